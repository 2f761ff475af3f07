//! Socket Mode: reading envelopes, and acknowledging each once its event is on disk.

use std::convert::Infallible;

use futures_util::{StreamExt, stream::FuturesUnordered};
use nacelle_actors::{
    adapter::{Class, Failure},
    channel::Intake,
};
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc};

use super::{Slack, api::text_at};
use crate::channels::wire::{BACKLOG, Wire};

impl Slack {
    /// Slack retires each connection after some hours. Its successor opens while it still delivers.
    pub(super) async fn listen(&self, intake: &Intake) -> Result<Infallible, Failure> {
        let bot = text_at(&self.api.call("auth.test", &[]).await?, "/user_id")?;
        let retiring = Notify::new();
        let connect = || self.connection(intake, &bot, &retiring);
        let mut connections = FuturesUnordered::from_iter([connect()]);
        loop {
            tokio::select! {
                biased;
                () = retiring.notified() => connections.push(connect()),
                Some(Err(ended)) = connections.next() => {
                    if connections.is_empty() || ended.class == Class::Permanent {
                        return Err(ended);
                    }
                }
            }
        }
    }

    async fn connection(&self, intake: &Intake, bot: &str, retiring: &Notify) -> Result<Infallible, Failure> {
        let opened = self.api.call_as(&self.api.app, "apps.connections.open", &[]).await?;
        let wire = self.api.web.socket(&text_at(&opened, "/url")?).await?;
        let (queue, mut backlog) = mpsc::channel::<Value>(BACKLOG);
        // No more can be stored than were queued.
        let (stored, acknowledgements) = mpsc::unbounded_channel();
        let store = async {
            let mut envelopes = Vec::new();
            while backlog.recv_many(&mut envelopes, BACKLOG).await > 0 {
                let mut events = Vec::new();
                for envelope in &envelopes {
                    events.extend(self.event(envelope, bot).await);
                }
                intake.hand_over(events).await?;
                // If the connection is gone, Slack sends them again.
                envelopes.drain(..).for_each(|mut envelope| _ = stored.send(envelope["envelope_id"].take()));
            }
            Ok::<_, Failure>(())
        };
        // What has arrived is stored even if the connection ends.
        let read = async { Ok(read(wire, intake, retiring, queue, acknowledgements).await) };
        tokio::try_join!(read, store)?.0
    }
}

async fn read(
    mut wire: Wire,
    intake: &Intake,
    retiring: &Notify,
    queue: mpsc::Sender<Value>,
    mut acknowledgements: mpsc::UnboundedReceiver<Value>,
) -> Result<Infallible, Failure> {
    let mut retiring = Some(retiring);
    loop {
        let frame = tokio::select! {
            frame = wire.receive(intake) => frame?,
            Some(id) = acknowledgements.recv() => {
                wire.send(json!({ "envelope_id": id })).await?;
                continue;
            }
        };
        match frame["type"].as_str() {
            Some("hello") => intake.connected(),
            Some("disconnect") if frame["reason"] == "link_disabled" => {
                return Err(Failure::permanent(
                    "Socket Mode is off: switch it on in the Slack app's settings",
                ));
            }
            Some("disconnect") => retiring.take().into_iter().for_each(Notify::notify_one),
            _ if frame["envelope_id"].is_string() => queue.send(frame).await.map_err(Failure::transient)?,
            _ => intake.skipped("a frame that is no envelope"),
        }
    }
}
