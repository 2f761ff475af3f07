//! Asking `inbound.db` what is due. This runs after each commit, on the same thread.

use std::collections::HashSet;

use nacelle_schema::{
    Result, Timestamp,
    link::Turn,
    message::{Kind, Outcome, Row},
    text::preview,
};
use rusqlite::Connection;

use super::{Awaited, Ending};
use crate::{
    envelope::{Asker, Origin, Place},
    policy::{fairness::Urgency, turn},
    store::{
        incoming::{self, Stored},
        outgoing::{self, Delivery, Status},
    },
};

const CONTEXT_ROWS: usize = 20;
const CONTEXT_CHARS: usize = 4000;
const MAX_JOINED: usize = 50;
/// The most lanes that one session sends on at once.
const MAX_LENT: usize = 32;

pub(super) struct Survey {
    pub now: Timestamp,
    pub wanted: Wanted,
    pub lent: HashSet<String>,
    pub watched: Vec<Awaited>,
}

pub(super) enum Wanted {
    Nothing,
    /// Only whether a sandbox is needed.
    Whether,
    Turn,
    Join {
        route: String,
        after: i64,
    },
}

pub(super) struct Agenda {
    pub work: Work,
    /// Rows to deliver now, by lane.
    pub lanes: Vec<(String, Vec<Delivery>)>,
    pub endings: Vec<(Awaited, Ending)>,
    /// The next retry or delayed delivery.
    pub due: Option<Timestamp>,
}

pub(super) enum Work {
    None,
    Waiting { urgency: Urgency, place: Option<Place>, untold: bool },
    Turn(Turn, Box<Offer>),
    Join { rows: Vec<Row>, open: bool },
}

/// What the session remembers of a turn that it has offered.
pub(super) struct Offer {
    pub origin: Origin,
    /// The sender of its first row.
    pub starter: String,
    pub rows: Vec<i64>,
    pub joined: Vec<i64>,
    pub context_up_to: Option<i64>,
    open: bool,
}

impl Offer {
    pub fn wanted(&self) -> Wanted {
        match self.joined.last().or(self.rows.last()) {
            Some(&after) if self.open && self.joined.len() < MAX_JOINED => {
                Wanted::Join { route: self.origin.route(), after }
            }
            _ => Wanted::Nothing,
        }
    }

    pub fn join(&mut self, rows: &[Row], open: bool) {
        self.joined.extend(rows.iter().map(|row| row.key.seq));
        self.open = open;
    }
}

impl Survey {
    pub fn take(self, db: &Connection) -> Result<Agenda> {
        let mut due = vec![incoming::next_retry(db, self.now)?];
        let mut lanes = Vec::new();
        for lane in outgoing::lanes(db)?.into_iter().filter(|lane| !self.lent.contains(lane)) {
            let rows = outgoing::head(db, &lane, self.now)?;
            match rows.first().map(|first| first.retry_at.filter(|at| *at > self.now)) {
                None => due.push(outgoing::next_delayed(db, &lane, self.now)?),
                Some(Some(retry_at)) => due.push(Some(retry_at)),
                Some(None) => lanes.push((lane, rows)),
            }
            if lanes.len() + self.lent.len() >= MAX_LENT {
                break;
            }
        }
        let mut endings = Vec::new();
        for awaited in &self.watched {
            endings.extend(self.ending(db, awaited)?.map(|ending| (awaited.clone(), ending)));
        }
        Ok(Agenda { work: self.work(db)?, lanes, endings, due: due.into_iter().flatten().min() })
    }

    fn work(&self, db: &Connection) -> Result<Work> {
        let load = |seqs: &[i64]| -> Result<Vec<Stored>> {
            seqs.iter().filter_map(|seq| incoming::by_seq(db, *seq).transpose()).collect()
        };
        let pick = match &self.wanted {
            Wanted::Nothing => return Ok(Work::None),
            Wanted::Join { route, after } => {
                let pick = turn::join(&incoming::candidates(db, *after, self.now)?, route);
                let rows = load(&pick.seqs)?.into_iter().map(|stored| stored.row).collect();
                return Ok(Work::Join { rows, open: pick.open });
            }
            Wanted::Whether | Wanted::Turn => turn::start(&incoming::candidates(db, 0, self.now)?),
        };
        let wants_turn = matches!(self.wanted, Wanted::Turn);
        let rows = load(if wants_turn { &pick.seqs } else { pick.seqs.get(..1).unwrap_or_default() })?;
        let Some(first) = rows.first() else { return Ok(Work::None) };
        if !wants_turn {
            let urgency =
                if matches!(first.origin.asker, Asker::Task { .. }) { Urgency::Task } else { Urgency::Live };
            let place = first.origin.audience().cloned();
            return Ok(Work::Waiting { urgency, place, untold: incoming::has_untold(db)? });
        }
        let takes_context = !matches!(first.row.message.kind, Kind::Command(_));
        let context = incoming::context(db, if takes_context { CONTEXT_ROWS } else { 0 })?;
        let offer = Offer {
            origin: first.origin.clone(),
            starter: first.row.message.sender.id.clone(),
            rows: pick.seqs,
            joined: Vec::new(),
            context_up_to: context.first().map(|newest| newest.row.key.seq),
            open: pick.open,
        };
        let shorten = |Stored { mut row, .. }| {
            row.message.text = preview(&row.message.text, CONTEXT_CHARS).into_owned();
            row
        };
        let context = context.into_iter().rev().map(shorten).collect();
        let turn =
            Turn { rows: rows.into_iter().map(|stored| stored.row).collect(), context, echoes: Vec::new() };
        Ok(Work::Turn(turn, Box::new(offer)))
    }

    fn ending(&self, db: &Connection, awaited: &Awaited) -> Result<Option<Ending>> {
        const FAILED: Ending = Ending::Settled(Outcome::Failed);
        match awaited {
            Awaited::Outgoing(id) => Ok(match outgoing::get(db, *id)?.map(|delivery| delivery.status) {
                Some(Status::Pending) => None,
                Some(Status::Delivered) => Some(Ending::Settled(Outcome::Answered)),
                Some(Status::Failed) | None => Some(FAILED),
            }),
            Awaited::Row(id) => {
                let Some(stored) = incoming::by_id(db, id)? else { return Ok(Some(FAILED)) };
                let ending = stored.outcome.map(Ending::Settled).or(stored.told.then_some(Ending::Delayed));
                let unsent = match stored.origin.own_chat().filter(|_| ending.is_some()) {
                    Some(place) => !outgoing::head(db, place.chat.as_str(), self.now)?.is_empty(),
                    None => false,
                };
                Ok(ending.filter(|_| !unsent))
            }
        }
    }
}
