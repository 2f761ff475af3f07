//! A live session's lifetime: opening its file, running its three actors together, and closing it.
//!
//! If one of the three panics, all end, and the router starts them again from disk.

use std::{fs, io, sync::Arc};

use futures_util::FutureExt;
use nacelle_schema::{Code, Error, Result, db, entities};
use rusqlite::Connection;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Mail, Runner, Session};
use crate::{
    Hub,
    container::Container,
    drainer::Drainer,
    home::SessionDir,
    router,
    status::ActorKind,
    store::{
        batch::{Batch, Job, Writer},
        files,
    },
    supervise::{Desk, Postbox, blocking},
};

/// Mail may be sent at once; it waits until the file is open. Cancelling `stop` ends the actors.
pub(crate) fn start(hub: &Hub, record: Arc<entities::Session>, stop: CancellationToken) -> Postbox<Mail> {
    let desk = Desk::new(hub.metrics.of(ActorKind::Session));
    let (postbox, shared) = (desk.postbox.clone(), hub.clone());
    hub.worker().spawn(async move {
        let lived = std::panic::AssertUnwindSafe(live(&shared, &record, desk, stop)).catch_unwind().await;
        match lived {
            Ok(Err(error)) if error.code == Code::Corrupt => set_aside(&shared, &record, error).await,
            Ok(Err(error)) => shared.problem(cannot_open(&record), error),
            // The panic has been printed, and the router restarts the session.
            Ok(Ok(())) | Err(_) => {}
        }
        shared.router.tell(router::Mail::Ended(record.id.clone()));
    });
    postbox
}

async fn live(
    hub: &Hub,
    record: &Arc<entities::Session>,
    desk: Desk<Session, Mail>,
    stop: CancellationToken,
) -> Result<()> {
    let dir = hub.home.session(&record.id);
    let writer = match open(&dir).await {
        Err(error) if error.code == Code::Corrupt => {
            set_aside(hub, record, error).await;
            open(&dir).await?
        }
        opened => opened?,
    };
    hub.resolved(cannot_open(record));
    let (keeper, returned) = oneshot::channel();
    let (corrupt, mut damage) = oneshot::channel();
    let container = Desk::new(hub.metrics.of(ActorKind::Container));
    let drainer = Desk::new(hub.metrics.of(ActorKind::Drainer));
    let own = desk.postbox.clone();
    let session = Session {
        hub: hub.clone(),
        record: record.clone(),
        batch: Batch::new(Inbound(Some((writer, keeper)))),
        own: own.clone(),
        container: container.postbox.clone(),
        drainer: drainer.postbox.clone(),
        corrupt: Some(corrupt),
        runner: Runner::Away,
        epoch: 0,
        setbacks: None,
        lent: Default::default(),
        watches: Vec::new(),
        showing: None,
        received: 0,
        last_request: tokio::time::Instant::now(),
        alarm: None,
    };
    let sandbox = Container::new(hub.clone(), record.clone(), container.postbox.clone(), own.clone());
    tokio::select! {
        _ = desk.run(session) => {}
        _ = container.run(sandbox) => {}
        _ = drainer.run(Drainer::new(hub.clone(), record.clone(), own)) => {}
        () = stop.cancelled() => {}
    }
    if let Ok(writer) = returned.await {
        // Closing writes the log back into the file and syncs it.
        blocking(move || drop(writer)).await;
    }
    damage.try_recv().map_or(Ok(()), Err)
}

fn cannot_open(record: &entities::Session) -> String {
    format!("session {} cannot be opened", record.id)
}

async fn open(dir: &SessionDir) -> Result<Writer> {
    let dir = dir.clone();
    blocking(move || {
        files::create_dir(dir.root())?;
        let db = db::INBOUND.open(&dir.inbound())?;
        // There can be thousands of these, and each reads little but its newest pages.
        db.pragma_update(None, "cache_size", -512)?;
        Ok(Writer::new(db))
    })
    .await
}

/// Keeps the damaged file for the operator, and lets the session go on with a new one.
async fn set_aside(hub: &Hub, record: &entities::Session, error: Error) {
    let (dir, now) = (hub.home.session(&record.id), hub.clock.now());
    let aside = dir.root().join(format!("corrupt-{}.db", now.0));
    let text = format!(
        "Session {} had a corrupt database ({error}). It was set aside as {}, and the session starts afresh. \
         Messages that it had not answered or delivered yet are in that file only.",
        record.id,
        aside.display()
    );
    let moved = blocking(move || {
        match fs::rename(dir.inbound().with_extension("db-wal"), aside.with_extension("db-wal")) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => fs::rename(dir.inbound(), aside),
        }
    });
    let subject = format!("session {}", record.id);
    if let Err(cause) = moved.await {
        return hub.problem(subject, format!("its database is corrupt and cannot be moved: {cause}"));
    }
    hub.problem(&subject, &text);
    let hub = hub.clone();
    // Not awaited: this session may be the outbox, which carries the notice.
    actix_rt::spawn(async move {
        let told = hub.tell_owners(&format!("{subject} corrupt {now}"), &text).await;
        told.unwrap_or_else(|error| tracing::error!("cannot tell the owners: {error}"));
    });
}

/// The connection. Wherever it is dropped, it goes back to the cell to be closed off the actors' thread.
pub(super) struct Inbound(Option<(Writer, oneshot::Sender<Writer>)>);

impl Inbound {
    pub fn commit_then<T>(
        &mut self,
        jobs: Vec<Job>,
        query: impl FnOnce(&Connection) -> Result<T>,
    ) -> Result<T> {
        let (writer, _) = self.0.as_mut().expect("only dropping takes the connection");
        writer.commit(jobs, |_| {})?;
        query(&writer.db)
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        if let Some((writer, keeper)) = self.0.take() {
            // If the cell is gone too, the connection closes here.
            let _ = keeper.send(writer);
        }
    }
}
