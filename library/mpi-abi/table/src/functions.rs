//! Reads `functions.txt`, and spells each row out in all its forms.

use crate::{c_name, rows};

/// One C function.
#[derive(Clone)]
pub struct Function {
    pub(crate) chapter: &'static str,
    pub(crate) name: String,
    /// The name in its row, which all the forms share.
    pub(crate) row_name: &'static str,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) variadic: bool,
    /// What it returns, unless that is an error code that has been through a handler.
    pub(crate) returns: Option<&'static str>,
    /// The Rust call that implements it.
    pub(crate) target: &'static str,
    pub(crate) hot: bool,
    pub(crate) fast: bool,
    pub(crate) large: bool,
    pub(crate) form: Option<Form>,
}

/// The forms of a collective.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    Blocking,
    Nonblocking,
    Persistent,
}

/// One parameter of a C function.
#[derive(Clone)]
pub struct Parameter {
    pub(crate) constant: bool,
    pub(crate) base: &'static str,
    /// The name with its stars and brackets.
    declarator: &'static str,
}

impl Parameter {
    fn parse(text: &'static str, large: bool) -> Self {
        let unqualified = text.trim_start_matches("const ");
        let Some((base, declarator)) = unqualified.split_once(' ') else {
            panic!("functions.txt: a parameter needs a type and a name: {text}")
        };
        let base =
            base.split_once('|').map_or(base, |(small, big)| if large { big } else { small });
        Self { constant: unqualified != text, base, declarator }
    }

    pub(crate) fn name(&self) -> &'static str {
        let name = self.declarator.trim_start_matches('*');
        name.split_once('[').map_or(name, |(name, _)| name)
    }

    pub(crate) fn is_array(&self) -> bool {
        self.declarator.contains('[')
    }

    /// How many pointers lead to the base type. An array of arrays lies flat, so it is one.
    pub(crate) fn depth(&self) -> usize {
        self.declarator.matches('*').count() + usize::from(self.is_array())
    }

    fn in_c(&self) -> String {
        let qualifier = if self.constant { "const " } else { "" };
        format!("{qualifier}{} {}", c_name(self.base), self.declarator)
    }
}

impl Function {
    /// Its name in C.
    pub fn c_name(&self) -> String {
        c_name(&self.name)
    }

    /// Its C declaration, with `prefix` before the name.
    pub fn prototype(&self, prefix: &str) -> String {
        let mut parameters: Vec<_> = self.parameters.iter().map(Parameter::in_c).collect();
        parameters.extend(self.variadic.then(|| "...".to_owned()));
        let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
        let returns = c_name(self.returns.unwrap_or("int"));
        format!("{returns} {prefix}{}({parameters});", self.c_name())
    }

    fn parse(chapter: &'static str, row: &'static str, large: bool) -> Self {
        let split = |text: &'static str, at| match text.split_once(at) {
            Some((before, after)) => (before, Some(after)),
            None => (text, None),
        };
        let Some((declaration, target)) = row.split_once(" = ") else {
            panic!("functions.txt: a row needs a target: {row}")
        };
        let (declaration, returns) = split(declaration, " -> ");
        let Some((head, list)) = declaration.strip_suffix(')').and_then(|d| d.split_once('('))
        else {
            panic!("functions.txt: a row needs a parameter list: {row}")
        };
        let mut marks: Vec<_> = head.split(' ').collect();
        let name = marks.pop().expect("a split has a last piece");
        assert!(
            marks.iter().all(|mark| ["hot", "fast", "collective"].contains(mark)),
            "unknown mark: {row}"
        );
        let parameters = list.split(", ").filter(|text| !["", "..."].contains(text));
        Self {
            chapter,
            name: name.to_owned(),
            row_name: name,
            parameters: parameters.map(|text| Parameter::parse(text, large)).collect(),
            variadic: list.ends_with("..."),
            returns,
            target,
            hot: marks.contains(&"hot"),
            fast: marks.contains(&"fast"),
            large,
            form: marks.contains(&"collective").then_some(Form::Blocking),
        }
    }

    fn in_form(&self, form: Form, name: String, more: &[&'static str]) -> Self {
        let mut function = Self { name, form: Some(form), hot: false, fast: false, ..self.clone() };
        function.parameters.extend(more.iter().map(|text| Parameter::parse(text, false)));
        function
    }

    fn in_all_forms(self) -> Vec<Self> {
        let mut forms = Vec::new();
        if self.form.is_some() {
            let (name, request) = (&self.name, "Request *request");
            let nonblocking = format!("I{}", name.to_lowercase());
            forms.push(self.in_form(Form::Nonblocking, nonblocking, &[request]));
            forms.push(self.in_form(
                Form::Persistent,
                format!("{name}_init"),
                &["Info info", request],
            ));
        }
        forms.insert(0, self);
        for function in forms.iter_mut().filter(|function| function.large) {
            function.name.push_str("_c");
        }
        forms
    }
}

/// Every function, in every form but `PMPI_`.
pub fn functions() -> Vec<Function> {
    let mut functions = Vec::new();
    for (chapter, row) in rows(include_str!("../functions.txt")) {
        functions.extend(Function::parse(chapter, row, false).in_all_forms());
        if row.contains('|') {
            functions.extend(Function::parse(chapter, row, true).in_all_forms());
        }
    }
    functions
}
