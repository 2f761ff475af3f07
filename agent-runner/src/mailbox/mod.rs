//! The main loop: hands over what the last runner left, then runs one turn at a time.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt};
use nacelle_schema::{
    Code, Result,
    db::Durability,
    link::{self, FromRunner, Setup, ToRunner},
    message::Row,
    refuse,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::{mpsc, watch},
};

use crate::{
    journal::Journal,
    link::Link,
    providers::Providers,
    proxy,
    runner::{Places, Runner},
    socket,
    turn::Turn,
};

/// Returns when the link closes.
pub async fn serve(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mut places: Places,
) -> Result<()> {
    let (link, frames) = Link::open(io).await?;
    let journal = Journal::open(&places.session)?;
    let web = TcpListener::bind(places.proxy).await;
    let web =
        web.map_err(|error| Code::Unavailable.because(format!("cannot listen on loopback: {error}")))?;
    places.proxy = web.local_addr()?;
    let runner = Runner::new(places, link, journal);
    runner.listen(&runner.places.socket, socket::converse)?;
    let _release = Release(&runner);

    let (turns, offered) = mpsc::channel(1);
    let (setups, setup) = watch::channel(None);
    let ended = tokio::select! {
        biased;
        ended = read_frames(&runner, frames, setups, turns) => ended,
        ended = run_turns(&runner, offered) => ended,
        () = beat(&runner, setup) => Ok(()),
        () = proxy::serve(&runner, web) => Ok(()),
    };
    if ended.as_ref().is_err_and(|error| error.code == Code::Corrupt) {
        runner.journal.abandon()?;
    }
    ended
}

/// The runner and its last turn hold each other, which would keep the journal open.
struct Release<'a>(&'a Runner);

impl Drop for Release<'_> {
    fn drop(&mut self) {
        self.0.latest_turn.lock().take();
    }
}

async fn read_frames(
    runner: &Arc<Runner>,
    frames: impl Stream<Item = Result<ToRunner>>,
    setups: watch::Sender<Option<Arc<Setup>>>,
    turns: mpsc::Sender<Arc<Turn>>,
) -> Result<()> {
    let mut frames = pin!(frames);
    while let Some(frame) = frames.next().await {
        let latest = runner.latest_turn.lock().clone();
        match (frame?, latest) {
            (ToRunner::Setup(setup), _) => drop(setups.send_replace(Some(setup.into()))),
            (ToRunner::Confirm(id), _) => {
                runner.journal.write(Durability::Crash, |store| store.confirm(id))?
            }
            (ToRunner::Turn(offer), _) => {
                let Some(setup) = setups.borrow().clone() else {
                    refuse!(Usage, "a turn came before the setup")
                };
                let rows = unfinished(runner, offer.rows)?;
                let Some(turn) = Turn::new(runner.clone(), setup, link::Turn { rows, ..offer }) else {
                    runner.link.send(&FromRunner::Ready);
                    continue;
                };
                *runner.latest_turn.lock() = Some(turn.clone());
                if turns.try_send(turn).is_err() {
                    refuse!(Usage, "a turn came before the runner was ready");
                }
            }
            (ToRunner::Join(rows), Some(turn)) => turn.join(unfinished(runner, rows)?),
            (ToRunner::Interrupt, Some(turn)) => turn.interrupt(),
            (ToRunner::Join(_) | ToRunner::Interrupt, None) => {}
        }
    }
    Ok(())
}

/// A broker whose file was rolled back offers rows that are done. They get the same commits again.
fn unfinished(runner: &Runner, offered: Vec<Row>) -> Result<Vec<Row>> {
    let (mut rows, mut resent) = (Vec::new(), Vec::new());
    for row in offered {
        let commits = runner.journal.read(|store| store.commits_for(row.key))?;
        if !commits.iter().flat_map(|commit| &commit.acks).any(|ack| ack.row == row.key) {
            rows.push(row);
            continue;
        }
        for commit in commits {
            if !resent.contains(&commit.id) {
                resent.push(commit.id);
                runner.link.send(&FromRunner::Commit(commit));
            }
        }
    }
    Ok(rows)
}

async fn run_turns(runner: &Runner, mut offered: mpsc::Receiver<Arc<Turn>>) -> Result<()> {
    for commit in runner.journal.read(|store| store.unconfirmed())? {
        runner.link.send(&FromRunner::Commit(commit));
    }
    let mut providers = Providers::default();
    runner.link.send(&FromRunner::Ready);
    while let Some(turn) = offered.recv().await {
        providers.run(&turn).await?;
        turn.close();
        runner.link.send(&FromRunner::Ready);
    }
    Ok(())
}

async fn beat(runner: &Runner, mut setup: watch::Receiver<Option<Arc<Setup>>>) {
    loop {
        let period =
            setup.borrow_and_update().as_ref().map(|setup| Duration::from_millis(setup.heartbeat_millis));
        if let Ok(Err(_closed)) = tokio::time::timeout(period.unwrap_or(Duration::MAX), setup.changed()).await
        {
            return;
        }
        runner.link.send(&FromRunner::Heartbeat);
    }
}

#[cfg(test)]
mod tests;
