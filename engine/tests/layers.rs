//! The engine's modules depend on each other in one direction only.

use std::{collections::BTreeMap, fs, path::Path};

use syn::visit::{self, Visit};

/// From the bottom. A module may use those of earlier rows, and no other module of its own row.
const LAYERS: &[&[&str]] = &[
    &["error", "extensions"],
    &["fallible", "info", "attribute", "group", "buffer"],
    &["datatype"],
    &["op"],
    &["worker"],
    &["pt2pt"],
    &["collective"],
    &["comm"],
    &["rma", "io", "dpm", "ft", "topology", "diagnosis"],
    &["init"],
    &["raw"],
    &["api"],
];

/// Types are not known here, so a method call counts if its receiver has one of these names.
const RECEIVERS: [&str; 7] = ["self", "engine", "worker", "shared", "routes", "comm", "parent"];

/// What one file names and defines, apart from its tests.
#[derive(Default)]
struct File {
    /// Its module's path below the crate.
    module: Vec<String>,
    /// Paths from the crate's root.
    uses: Vec<Vec<String>>,
    calls: Vec<String>,
    functions: Vec<String>,
    /// The methods that it gives to the engine or to a communicator, which need no import.
    added_methods: Vec<String>,
}

impl File {
    fn parse(module: &str, text: &str) -> Self {
        let module = module.split('/').filter(|it| *it != "mod").map(Into::into).collect();
        let mut file = Self { module, ..Self::default() };
        file.visit_file(&syn::parse_file(text).unwrap());
        file
    }

    fn add_path(&mut self, path: &[String]) {
        let supers = path.iter().take_while(|it| *it == "super").count();
        if path[0] == "crate" {
            self.uses.push(path[1..].to_vec());
        } else if supers > 0 {
            self.uses.push([&self.module[..self.module.len() - supers], &path[supers..]].concat());
        }
    }

    fn add_tree(&mut self, mut path: Vec<String>, tree: &syn::UseTree) {
        match tree {
            syn::UseTree::Path(it) => {
                path.push(it.ident.to_string());
                return self.add_tree(path, &it.tree);
            }
            syn::UseTree::Group(it) => {
                return it.items.iter().for_each(|it| self.add_tree(path.clone(), it));
            }
            syn::UseTree::Name(syn::UseName { ident })
            | syn::UseTree::Rename(syn::UseRename { ident, .. }) => path.push(ident.to_string()),
            syn::UseTree::Glob(_) => path.push("*".into()),
        }
        self.add_path(&path);
    }
}

impl Visit<'_> for File {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.ident != "tests" {
            self.module.push(item.ident.to_string());
            visit::visit_item_mod(self, item);
            self.module.pop();
        }
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(&Vec::from_iter(path.segments.iter().map(|it| it.ident.to_string())));
        visit::visit_path(self, path);
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        let receiver = match &*call.receiver {
            syn::Expr::Path(it) => it.path.get_ident(),
            syn::Expr::MethodCall(it) => Some(&it.method),
            syn::Expr::Field(syn::ExprField { member: syn::Member::Named(it), .. }) => Some(it),
            _ => None,
        };
        if receiver.is_some_and(|it| RECEIVERS.iter().any(|name| it == name)) {
            self.calls.push(call.method.to_string());
        }
        visit::visit_expr_method_call(self, call);
    }

    fn visit_signature(&mut self, signature: &syn::Signature) {
        self.functions.push(signature.ident.to_string());
        visit::visit_signature(self, signature);
    }

    fn visit_item_impl(&mut self, item: &syn::ItemImpl) {
        if let (None, syn::Type::Path(it)) = (&item.trait_, &*item.self_ty)
            && ["Engine", "Comm", "Routes"].iter().any(|name| it.path.is_ident(name))
        {
            self.added_methods.extend(item.items.iter().filter_map(|it| match it {
                syn::ImplItem::Fn(it) => it.sig.receiver().map(|_| it.sig.ident.to_string()),
                _ => None,
            }));
        }
        visit::visit_item_impl(self, item);
    }
}

fn row(module: &str) -> usize {
    let found = LAYERS.iter().position(|row| row.contains(&module));
    found.unwrap_or_else(|| panic!("`{module}` has no place in LAYERS"))
}

fn may_use(user: &str, used: &str) -> bool {
    user == used || row(used) < row(user)
}

/// `root` is the text of `lib.rs`, through whose exports a module may name another.
fn violations(root: &str, files: &[File]) -> Vec<String> {
    let root = File::parse("mod", &root.replace("pub use ", "use crate::"));
    let exports: BTreeMap<_, _> = root.uses.iter().map(|it| (&it[it.len() - 1], &it[0])).collect();
    let mut found = Vec::new();
    for file in files {
        let (user, name) = (&file.module[0], file.module.join("::"));
        for path in &file.uses {
            let is_module = LAYERS.concat().contains(&&*path[0]);
            let glob = || &exports[&"*".to_string()];
            let used =
                if is_module { &path[0] } else { *exports.get(&path[0]).unwrap_or_else(glob) };
            if !used.starts_with("twill_") && !may_use(user, used) {
                found.push(format!("{name} imports {} from {used}", path.join("::")));
            }
        }
        let (below, above): (Vec<_>, Vec<_>) =
            files.iter().partition(|it| may_use(user, &it.module[0]));
        for call in &file.calls {
            if let Some(owner) = above.iter().find(|it| it.added_methods.contains(call))
                && !below.iter().any(|it| it.functions.contains(call))
            {
                found.push(format!("{name} calls {call} of {}", owner.module[0]));
            }
        }
    }
    found.dedup();
    found
}

#[test]
fn no_module_uses_one_above_or_beside_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(&source).sort_by_file_name() {
        let path = entry.unwrap().into_path();
        if path.is_file() && !path.ends_with("lib.rs") && !path.ends_with("tests.rs") {
            let module = path.strip_prefix(&source).unwrap().with_extension("");
            files.push(File::parse(module.to_str().unwrap(), &fs::read_to_string(&path).unwrap()));
        }
    }
    assert!(LAYERS.concat().iter().all(|name| files.iter().any(|it| it.module[0] == *name)));
    let found = violations(&fs::read_to_string(source.join("lib.rs")).unwrap(), &files);
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn each_way_of_reaching_upwards_is_found() {
    let root = "pub use api::*; pub use ft::Consensus;";
    let count = |module, text| {
        let chapter = File::parse("ft/comm", "impl Comm { fn revoke(&self) {} }");
        violations(root, &[File::parse(module, text), chapter]).len()
    };
    for (module, text) in [
        ("worker/mod", "use crate::{error::fail, pt2pt::Engine};"),
        ("worker/task", "use super::super::comm::Comm;"),
        ("pt2pt/wire", "fn f() { crate::rma::serve() }"),
        ("comm/mod", "use crate::Consensus;"),
        ("comm/mod", "use crate::Communicator;"),
        ("rma/mod", "use crate::ft::Consensus;"),
        ("rma/mod", "fn f(comm: Comm) { comm.revoke() }"),
    ] {
        assert_eq!(count(module, text), 1, "{module}: {text}");
    }
    assert_eq!(count("api/mod", "use crate::Consensus; fn f(it: Comm) { it.revoke() }"), 0);
}
