//! Creating communicators, and checking that their members agree on them.

use std::sync::mpsc;

use twill::{
    Result,
    raw::{Comm, Request},
};

use super::Player;
use crate::random::plan::{
    creation::{Creation, Way},
    model::Name,
};

pub(super) enum Handle {
    Made(Comm),
    Coming(Request, mpsc::Receiver<Comm>),
}

impl Player<'_> {
    pub(super) async fn create(&mut self, creation: &Creation) -> Result<()> {
        let mine =
            |names: &[Name]| names.iter().copied().find(|&it| self.plan.models[it].has(self.me));
        let (Some(parent), result) = (mine(&creation.parents), mine(&creation.results)) else {
            return Ok(());
        };
        let parent = self.comm(parent).await?;
        let made = match &creation.way {
            Way::Dup => Some(parent.dup().await?),
            Way::Idup => {
                let (sender, coming) = mpsc::channel();
                let request = self.rank.engine().spawn(async move {
                    parent.dup().await.map(|comm| sender.send(comm).expect("the handle waits"))
                });
                self.comms.extend(result.map(|name| (name, Handle::Coming(request, coming))));
                return Ok(());
            }
            Way::Split(choices) => {
                let (colour, key) = choices[&self.me];
                parent.split(colour, key).await?
            }
        };
        match (made, result) {
            (Some(comm), Some(name)) => self.adopt(name, comm),
            (made, _) => assert_eq!(made.is_some(), result.is_some(), "whether it is a member"),
        }
        Ok(())
    }

    /// The communicator `name`, once it has been made.
    pub(super) async fn comm(&mut self, name: Name) -> Result<Comm> {
        match self.comms.get_mut(&name).expect("a plan uses only live communicators") {
            Handle::Made(comm) => Ok(comm.clone()),
            Handle::Coming(request, coming) => {
                request.await?;
                let comm = coming.try_recv().expect("a creation that succeeded has a result");
                self.adopt(name, comm.clone());
                Ok(comm)
            }
        }
    }

    fn adopt(&mut self, name: Name, comm: Comm) {
        let (model, me, id) = (&self.plan.models[name], self.me, comm.id());
        let agreed = *self.ledger.ids.borrow_mut().entry(name).or_insert(id);
        assert!(
            id == agreed,
            "communicator {name} has the id {id:?} here and {agreed:?} elsewhere"
        );
        assert!(self.ids.insert(id), "communicator {name} reuses the id {id:?}");
        assert_eq!(comm.rank(), model.rank_of(me), "its rank in communicator {name}");
        assert_eq!(
            comm.remote_group().is_some(),
            model.is_inter(),
            "the kind of communicator {name}"
        );
        for (group, due) in [(comm.group(), model.group(me)), (comm.targets(), model.targets(me))] {
            let found = group.addresses().map(|address| address.rank);
            assert!(found.eq(due.iter().copied()), "communicator {name} lacks the members {due:?}");
        }
        self.comms.insert(name, Handle::Made(comm));
    }
}
