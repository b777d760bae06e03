//! What each node has, and whether its ports conform.

use twill_hw_tests::conformance::CHECKS;
use twill_report::{Node, Outcome};

use super::{NODES, Validator};
use crate::{
    job::Task,
    message::{Fabric, Finding, Inventory, Step},
    plan::Group,
};

const ANSWERS: &str = "answers to the end";

impl Validator {
    /// Records the first check of each node, at that node's index.
    pub(super) fn inspect_nodes(&mut self) {
        self.runner.begin_phase(NODES.into(), self.nodes().len());
        self.runner.ping_all();
        let tasks =
            self.nodes().map(|node| Task { nodes: vec![node], steps: vec![Step::Inventory] });
        for (node, mut finding) in self.run(tasks.collect()).concat().into_iter().enumerate() {
            let inventory = finding.inventory.take();
            let (host, why) = (self.host(node), self.runner.loss(node).unwrap_or(&finding.detail));
            let described = match &inventory {
                Some(found) => Node { host: host.into(), ..found.node.clone() },
                None => Node::unreachable(host, why),
            };
            self.report.nodes.push(described);
            self.excluded[node] = inventory.is_none().then(|| "it could not be inspected".into());
            self.inventories[node] = inventory.map(|found| *found);
            self.record(NODES, ANSWERS, &[node], finding);
        }
        self.choose_fabric();
        if self.is_verbs() {
            self.nodes().for_each(|node| self.check_ports(node));
        }
    }

    fn inspected(&self) -> impl Iterator<Item = &Inventory> {
        self.inventories.iter().flatten()
    }

    /// One device anywhere means that the fabric is RDMA, and that a node without one is faulty.
    fn choose_fabric(&mut self) {
        let has_device = self.inspected().any(|found| found.has_device);
        let (other, name) =
            if self.nodes().len() == 1 { (Fabric::Shm, "shm") } else { (Fabric::Tcp, "tcp") };
        self.method.fabric =
            self.plan.fabric.unwrap_or(if has_device { Fabric::Verbs } else { other });
        let comparable = self
            .plan
            .criteria
            .check_baseline(self.method.fabric.kind().name(), self.excluded.len());
        self.report.obstacle = if self.inspected().next().is_none() {
            Some("no node could be inspected".into())
        } else if !has_device && self.plan.fabric.is_none_or(|fabric| fabric == Fabric::Verbs) {
            Some(format!(
                "no node has an RDMA device (see twill doctor); if {name} is what you mean to \
                 validate, give --transport {name}"
            ))
        } else {
            comparable.err()
        };
    }

    fn check_ports(&mut self, node: usize) {
        let Some(Inventory { ports, chosen, .. }) = self.inventories[node].clone() else { return };
        let is_expected = self.inspected().any(|found| found.has_device);
        self.excluded[node] = chosen.is_err().then(|| "it has no usable RDMA port".into());
        let finding = match &chosen {
            Ok(names) => Finding::passed(names.join(", ")),
            Err(why) if is_expected => Finding::failed(why),
            Err(why) => Finding::skipped(why),
        };
        self.record(NODES, "has a usable port", &[node], finding);
        // A second port is often left without a cable, but then on every node.
        for (name, fault) in ports.into_iter().filter(|_| chosen.is_ok()) {
            let others = self.inspected().filter(|it| it.relies_on(&name)).count();
            let finding = match fault {
                None => Finding::passed(""),
                Some(why) if others == 0 => {
                    Finding::skipped(format!("no node relies on it: {why}"))
                }
                Some(why) => {
                    Finding::failed(format!("{why} (nodes on which it is usable: {others})"))
                }
            };
            self.record(NODES, &format!("{name} is up"), &[node], finding);
        }
    }

    /// The reason to skip the checks of RDMA ports in this run, if there is one.
    pub(super) fn skip_without_verbs(&self) -> Option<Finding> {
        let why = match self.plan.fabric {
            _ if self.is_verbs() => return None,
            Some(fabric) => format!("the transport is {}", fabric.kind()),
            None => "no RDMA device was found".into(),
        };
        Some(Finding::skipped(why))
    }

    pub(super) fn check_conformance(&mut self) {
        if !self.plan.has(Group::Verbs) {
            return;
        }
        let group = &Group::Verbs.name();
        if let Some(skip) = self.skip_without_verbs() {
            return CHECKS
                .iter()
                .for_each(|check| self.record(group, check.name, &[], skip.clone()));
        }
        let task = |node: usize| {
            let ports = self.inventories[node].iter().flat_map(|found| &found.ports);
            let mut usable: Vec<_> =
                ports.filter(|it| it.1.is_none()).map(|it| &it.0[..]).collect();
            if usable.is_empty() {
                // The node is left out, and each check is shown as skipped.
                usable.push("");
            }
            let steps = usable.into_iter().flat_map(|port| {
                (0..CHECKS.len()).map(|check| Step::Conformance { port: port.into(), check })
            });
            Task { nodes: vec![node], steps: steps.collect() }
        };
        let tasks: Vec<_> = self.nodes().map(task).collect();
        self.runner.begin_phase(group.clone(), tasks.iter().map(|task| task.steps.len()).sum());
        for (task, findings) in tasks.iter().zip(self.run(tasks.clone())) {
            for (step, mut finding) in task.steps.iter().zip(findings) {
                let Step::Conformance { port, check } = step else { continue };
                if !port.is_empty() {
                    finding.detail = format!("{port}: {}", finding.detail);
                }
                self.record(group, CHECKS[*check].name, &task.nodes, finding);
            }
        }
    }

    /// Fails the first check of each node that was lost, whenever that was. Where none ever
    /// answered, it is the run that could not start.
    pub(super) fn report_lost_nodes(&mut self) {
        let has_started = self.nodes().any(|node| self.runner.has_answered(node));
        for node in self.nodes() {
            let Some(why) = self.runner.loss(node) else { continue };
            let check = &mut self.report.checks[node];
            check.detail = why.into();
            (check.outcome, check.blamed) =
                if has_started { (Outcome::Fail, vec![node]) } else { (Outcome::Skipped, vec![]) };
        }
    }
}
