//! A running container's streams, as a link and an exit.

use std::time::Duration;

use bollard::container::{AttachContainerResults, LogOutput};
use futures_util::StreamExt;
use nacelle_actors::runtime::Sandbox;
use tokio::io::{AsyncWriteExt, BufReader, DuplexStream};
use tokio_util::sync::CancellationToken;

use super::{remove, removed};
use crate::runtimes::stderr::Tail;

const BUFFER: usize = 64 << 10;
/// How long a container may outlive its link. Podman does not pass on the end of the input.
const GRACE: Duration = Duration::from_secs(3);

pub fn sandbox(
    client: bollard::Docker,
    id: String,
    streams: AttachContainerResults,
    kill: CancellationToken,
) -> Sandbox {
    let (link, ours) = tokio::io::duplex(BUFFER);
    let exit = async move {
        let mut tail = Tail::default();
        let ended = async { tokio::join!(relay(ours, streams, &mut tail, &kill), removed(&client, &id)).1 };
        let status = match kill.run_until_cancelled(Box::pin(ended)).await {
            Some(Ok(Some(code))) => format!("exit status {code}"),
            Some(Ok(None)) => "the container ended".into(),
            Some(Err(error)) => format!("the connection to Docker was lost: {error}"),
            None => match remove(&client, &id).await {
                Ok(()) => "killed".into(),
                Err(error) => format!("Docker did not confirm the kill: {error}"),
            },
        };
        tail.after(status)
    };
    Sandbox { link: Box::new(link), exit: Box::pin(exit) }
}

/// Runs until the container's output ends.
async fn relay(
    link: DuplexStream,
    streams: AttachContainerResults,
    tail: &mut Tail,
    kill: &CancellationToken,
) {
    let AttachContainerResults { mut output, mut input } = streams;
    let (from_broker, mut to_broker) = tokio::io::split(link);
    let inward = async {
        // An error here means what the end means: one side has gone.
        let _ = tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from_broker), &mut input).await;
        let _ = input.shutdown().await;
        tokio::time::sleep(GRACE).await;
        kill.cancel();
    };
    let outward = async {
        while let Some(Ok(frame)) = output.next().await {
            match frame {
                LogOutput::StdErr { message } => tail.push(&message),
                // After the broker has dropped the link, the last words on standard error still matter.
                frame => drop(to_broker.write_all(&frame.into_bytes()).await),
            }
        }
    };
    tokio::select! {
        () = inward => {}
        () = outward => {}
    }
}
