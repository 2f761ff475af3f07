//! The transactions that end a row: a runner's commit, a crash, a stop, or a delivery that fails.
//! Each stores the row's fate together with whatever must be said about it.

use std::{collections::HashMap, time::Duration};

use nacelle_schema::{
    Result, Timestamp,
    db::Record,
    entities::Session,
    ids::random_id,
    link::{Commit, MAX_TEXT},
    message::{Amendment, Body, Content, Message, Outcome, Outgoing, To},
    refuse,
};
use rusqlite::Connection;
use uuid::Uuid;

use crate::{
    envelope::{
        Asker, BROKER_ACTIONS, Load, Origin, Parcel, Place, TASK_LOG, TASK_SETTLED, Target, TaskLog,
        TaskSettled,
    },
    policy::retry::{self, MAX_TRIES},
    store::{
        incoming::{self, NewRow, Stored},
        outgoing::{self, Delivery, Status},
    },
};

/// Stores replies and acknowledgements. `lanes` has the target's id for each destination that is named.
///
/// A key that matches no row is from before this file was lost, or is forged. Its acknowledgement
/// settles nothing, and its message has the session's own chat and destinations, like any other.
pub(crate) fn commit(
    db: &Connection,
    session: &Session,
    commit: Commit,
    lanes: &HashMap<String, String>,
    now: Timestamp,
) -> Result<()> {
    for Outgoing { id, answers, body, deliver_after } in commit.outgoing {
        let origin = incoming::by_key(db, answers)?.map(|stored| stored.origin);
        let load = load(db, session, body, origin.as_ref())?;
        let mut delivery = Delivery { deliver_after, ..Delivery::new(id, Parcel { origin, load }, now) };
        if let Load::Message { target: Target::Named(name), .. } = &delivery.parcel.load
            && let Some(lane) = lanes.get(name)
        {
            delivery.lane.clone_from(lane);
        }
        delivery.insert(db)?;
    }
    for ack in commit.acks {
        if let Some(stored) = incoming::by_key(db, ack.row)?.filter(|stored| stored.outcome.is_none()) {
            settle(db, &stored, ack.outcome, now)?;
        }
    }
    Ok(())
}

fn load(db: &Connection, session: &Session, body: Body, origin: Option<&Origin>) -> Result<Load> {
    let series = origin.and_then(|origin| match &origin.asker {
        Asker::Task { series } => Some(series),
        _ => None,
    });
    match (body, series) {
        (Body::Action { name, .. }, _) if name.starts_with(BROKER_ACTIONS) => {
            refuse!(Forbidden, "the runner named one of the broker's own actions")
        }
        (Body::Action { name, args }, _) => Ok(Load::Action { name, args }),
        // A task's final text goes to its log, whatever the runner calls it.
        (
            Body::TaskLog { text } | Body::Message { to: To::Asker, content: Content { text, .. } },
            Some(series),
        ) => task_log(series, text),
        (Body::TaskLog { text }, None) => Ok(Load::Message {
            target: Target::Nowhere("it answers no task".into()),
            content: Content::text(text),
        }),
        (Body::Message { to, mut content }, _) => {
            if content.text.len() > MAX_TEXT {
                refuse!(Invalid, "the runner sent a text of over {MAX_TEXT} bytes");
            }
            if let Some(card) = &mut content.card {
                card.id = random_id("q", 12);
            }
            let target = match &content.amends {
                Some(amendment) => amended(db, amendment)?,
                None => target(session, to, origin),
            };
            Ok(Load::Message { target, content })
        }
    }
}

fn task_log(series: &str, text: String) -> Result<Load> {
    Ok(Load::Action {
        name: TASK_LOG.into(),
        args: serde_json::to_value(TaskLog { series: series.into(), text })?,
    })
}

fn chat_of(origin: &Origin) -> Option<Target> {
    origin.own_chat().map(|place| Target::Chat { place: place.clone(), about: origin.message_id.clone() })
}

fn target(session: &Session, to: To, origin: Option<&Origin>) -> Target {
    let asking_agent = origin.and_then(|origin| match &origin.asker {
        Asker::Agent(path) => Some(Target::Return(path.clone())),
        _ => None,
    });
    let place = session.chat_id.clone().map(|chat| Place { chat, thread: session.thread.clone() });
    let own_chat = origin.and_then(chat_of).or(place.map(|place| Target::Chat { place, about: None }));
    let target = match to {
        To::Named(name) => Some(Target::Named(name)),
        To::Asker => asking_agent.or(own_chat),
        To::OwnChat => own_chat.or(asking_agent),
    };
    target
        .unwrap_or_else(|| Target::Nowhere("this session has no chat of its own: name a destination".into()))
}

fn amended(db: &Connection, amendment: &Amendment) -> Result<Target> {
    let target = match amendment {
        Amendment::Edit { message } => {
            match outgoing::get(db, *message)?.map(|delivery| delivery.parcel.load) {
                Some(Load::Message { target, .. }) => Some(target),
                _ => None,
            }
        }
        Amendment::React { seq, .. } => {
            incoming::by_seq(db, *seq)?.and_then(|stored| chat_of(&stored.origin))
        }
    };
    Ok(target.unwrap_or_else(|| Target::Nowhere("this session has no such message".into())))
}

fn post(db: &Connection, origin: Option<Origin>, load: Load, now: Timestamp) -> Result<()> {
    Delivery::new(Uuid::now_v7(), Parcel { origin, load }, now).insert(db).map(drop)
}

fn settle(db: &Connection, stored: &Stored, outcome: Outcome, now: Timestamp) -> Result<()> {
    incoming::set_outcome(db, stored.row.key.seq, outcome)?;
    let Asker::Task { series } = &stored.origin.asker else { return Ok(()) };
    let args = serde_json::to_value(TaskSettled { series: series.clone(), row: stored.id.clone(), outcome })?;
    post(db, Some(stored.origin.clone()), Load::Action { name: TASK_SETTLED.into(), args }, now)
}

fn pending(db: &Connection, seqs: &[i64]) -> Result<Vec<Stored>> {
    seqs.iter().filter_map(|seq| incoming::pending(db, *seq).transpose()).collect()
}

/// The broker's word to whoever sent this row.
fn tell_asker(db: &Connection, origin: &Origin, text: &str, now: Timestamp) -> Result<()> {
    let message = |target| Load::Message { target, content: Content::text(text) };
    let load = match &origin.asker {
        Asker::Chat(place) => {
            message(Target::Chat { place: place.clone(), about: origin.message_id.clone() })
        }
        Asker::Agent(path) => message(Target::Return(path.clone())),
        Asker::Task { series } => task_log(series, text.to_owned())?,
    };
    post(db, Some(origin.clone()), load, now)
}

pub(super) fn settle_rest(db: &Connection, seqs: &[i64], outcome: Outcome, now: Timestamp) -> Result<()> {
    pending(db, seqs)?.iter().try_for_each(|stored| settle(db, stored, outcome, now))
}

/// Takes a try from each of these rows that is still pending, and fails those that have none left.
pub(super) fn charge(db: &Connection, seqs: &[i64], why: &str, unit: Duration, now: Timestamp) -> Result<()> {
    for stored in pending(db, seqs)? {
        if let Some(wait) = retry::after_crash(stored.tries, unit) {
            incoming::count_try(db, stored.row.key.seq, now + wait)?;
            continue;
        }
        tracing::warn!(row = stored.id, "failed after {MAX_TRIES} tries: {why}");
        let text = format!(
            "Sorry, I could not answer this: my sandbox stopped {MAX_TRIES} times while working on it."
        );
        tell_asker(db, &stored.origin, &text, now)?;
        settle(db, &stored, Outcome::Failed, now)?;
    }
    Ok(())
}

/// The cause is for `ncl status`: it can name paths that strangers should not learn.
pub(super) fn tell_of_delay(db: &Connection, now: Timestamp) -> Result<()> {
    let text = "I cannot start my sandbox right now. Your message is kept, and I will answer it once that works again.";
    incoming::take_untold(db)?.iter().try_for_each(|stored| tell_asker(db, &stored.origin, text, now))
}

/// Marks a delivery failed, and queues the word to its agent and to the owners.
pub(crate) fn fail_delivery(
    db: &Connection,
    session: &Session,
    delivery: &Delivery,
    summary: String,
    now: Timestamp,
) -> Result<()> {
    outgoing::save_progress(db, delivery.id, Status::Failed, &delivery.progress, None)?;
    if matches!(delivery.parcel.load, Load::Report { .. }) {
        return Ok(());
    }
    if let Some(origin) =
        delivery.parcel.origin.as_ref().filter(|origin| session.agent_id.is_some() && !origin.reports_failure)
    {
        // Waking the agent helps only if the asker can still hear it. Otherwise it learns at its next turn.
        let elsewhere = matches!(
            delivery.parcel.load,
            Load::Action { .. } | Load::Message { target: Target::Named(_), .. }
        );
        let row = NewRow {
            id: format!("failed:{}", Uuid::now_v7()),
            trigger: elsewhere && matches!(origin.asker, Asker::Chat(_)),
            origin: Origin { reports_failure: true, ..origin.clone() },
            message: Message::notice(&summary),
        };
        incoming::insert(db, &row, now)?;
    }
    let chain = Origin::chain(delivery.parcel.origin.as_ref(), &session.id, now);
    let subject = format!("{} {:?}", chain.id, delivery.progress.error);
    post(db, None, Load::Report { failed: delivery.id, summary, subject }, now)
}
