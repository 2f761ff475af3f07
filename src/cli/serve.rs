//! `ncl serve`.

use nacelle_actors::home::Home;
use nacelle_schema::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::client::{is_served, lock_unless_served};
use crate::broker::{Broker, CrashLoop, Lock, Mode, Options};

#[derive(clap::Args)]
pub struct Serve {
    /// Start at once, even after crashes in a row
    #[arg(long)]
    no_backoff: bool,
}

impl Serve {
    pub async fn run(self, home: Home) -> Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut stop = std::pin::pin!(async {
            tokio::select! { _ = terminate.recv() => {} _ = interrupt.recv() => {} }
        });
        let crashes = CrashLoop::of(&home);
        let delay = crashes.delay();
        // The lock is not held meanwhile, so that the operator's commands work.
        if !self.no_backoff && !delay.is_zero() && !is_served(&home) {
            tracing::warn!(
                "the last starts did not end in a clean stop: waiting {delay:?}, which --no-backoff skips"
            );
            if tokio::time::timeout(delay, &mut stop).await.is_ok() {
                return Ok(());
            }
        }
        let lock = lock_unless_served(&home).await?.map_or_else(|| Lock::take(&home), Ok)?;
        let broker = Broker::start(Options::new(home.clone(), Mode::Serve)?, lock)?;
        crashes.started();
        let http = broker.app.http.map_or("off".to_owned(), |address| format!("http://{address}"));
        tracing::info!(home = %home.root().display(), runtime = %broker.app.settings.runtime.kind, %http, "ready");

        if tokio::time::timeout(CrashLoop::STABLE_AFTER, &mut stop).await.is_err() {
            crashes.reset();
            stop.await;
        }
        tracing::info!("stopping");
        crashes.reset();
        broker.stop().await;
        Ok(())
    }
}
