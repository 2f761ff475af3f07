//! Taking a file that an agent wants to send. The broker never reads it from the workspace itself.

use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use nacelle_actors::{blocking, home::SessionDir, store::files};
use nacelle_schema::{Code, Result, link::MAX_FILE, refuse};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::io::StreamReader;
use uuid::Uuid;

/// The file gets its name only once it is whole and on disk, and never changes afterwards: what an
/// approver saw is what is sent.
pub(super) async fn receive(session: SessionDir, id: &str, body: Incoming) -> Result<()> {
    let id: Uuid = id.parse().map_err(|_| Code::Usage.because("a file's id must be a UUID"))?;
    let dir = session.outbox();
    let partial =
        blocking(move || files::create_dir(&dir).and_then(|()| tempfile::NamedTempFile::new_in(&dir)))
            .await?;
    let mut file = tokio::fs::File::from_std(partial.as_file().try_clone()?);
    let bytes = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    if tokio::io::copy_buf(&mut bytes.take(MAX_FILE + 1), &mut file).await? > MAX_FILE {
        refuse!(Invalid, "a file can be {} MiB at most", MAX_FILE >> 20);
    }
    file.flush().await?;
    file.sync_all().await?;
    let keep = move || match partial.persist_noclobber(session.outbox().join(id.to_string())) {
        Err(failed) if failed.error.kind() != std::io::ErrorKind::AlreadyExists => Err(failed.error),
        _ => files::sync_dir(&session.outbox()),
    };
    Ok(blocking(keep).await?)
}
