//! The operator's Unix socket. Whoever can open it is the operator.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::StreamExt;
use nacelle_schema::{
    Code, Result,
    link::{Frames, MAX_FRAME, encode},
    socket::{Line, Request, Response},
};
use serde_json::Value;
use tokio::{
    io::AsyncWriteExt,
    net::{UnixListener, UnixStream},
    sync::mpsc,
};
use tokio_util::{
    codec::FramedRead,
    task::{AbortOnDropHandle, TaskTracker},
};

use crate::{
    app::App,
    command::{self, Caller},
};

/// Calls `use_path` with a path to the socket that fits the 104 bytes of a socket address.
pub fn with_short_path<T>(socket: &Path, use_path: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (socket.parent(), socket.file_name()) {
        (Some(dir), Some(name)) if socket.as_os_str().len() >= 104 && cfg!(target_os = "linux") => {
            let dir = File::open(dir)?;
            use_path(&Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(name))
        }
        _ => use_path(socket),
    }
}

pub struct SocketServer {
    path: PathBuf,
    clients: TaskTracker,
    _accepting: AbortOnDropHandle<()>,
}

impl SocketServer {
    /// The caller holds the home's lock, so a socket that is there is a dead broker's.
    pub fn start(app: &App) -> Result<Self> {
        let path = app.hub.home.socket();
        // If it is there and stays, binding says so.
        let _ = fs::remove_file(&path);
        let listener = with_short_path(&path, |path| UnixListener::bind(path)).map_err(|error| {
            Code::Unavailable.because(format!("cannot listen on {}: {error}", path.display()))
        })?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        let clients = TaskTracker::new();
        let accepting = tokio::spawn(accept(app.clone(), listener, clients.clone()));
        Ok(Self { path, clients, _accepting: AbortOnDropHandle::new(accepting) })
    }

    pub async fn close(self, wait_for_clients: bool) {
        // The next broker removes it otherwise.
        let _ = fs::remove_file(&self.path);
        if wait_for_clients {
            // A client that connected just before is accepted meanwhile.
            tokio::time::sleep(Duration::from_millis(1)).await;
            self.clients.close();
            self.clients.wait().await;
        }
    }
}

async fn accept(app: App, listener: UnixListener, clients: TaskTracker) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(clients.spawn(serve(app.clone(), stream))),
            Err(error) => {
                tracing::error!("cannot accept on the socket: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// An error means that the client has gone.
async fn serve(app: App, stream: UnixStream) -> io::Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut requests = FramedRead::new(reader, Frames::<Request>::up_to(MAX_FRAME));
    while let Some(request) = requests.next().await {
        let request = match request {
            Ok(request) => request,
            Err(error) => return writer.write_all(&encode(&Response::new(Value::Null, Err(error)))).await,
        };
        let (id, (events, mut sent)) = (request.id.clone(), mpsc::channel(64));
        // A task of its own, so that a change is finished even if the client leaves.
        let app = app.clone();
        let running =
            tokio::spawn(async move { command::run(&app, Caller::Operator, request, Some(events)).await });
        loop {
            let event = tokio::select! {
                event = sent.recv() => event,
                () = hung_up(requests.get_ref().as_ref()) => return Ok(()),
            };
            let Some(event) = event else { break };
            writer.write_all(&encode(&Line::Event { id: id.clone(), event })).await?;
        }
        let result = running
            .await
            .unwrap_or_else(|_| Err(Code::Internal.because("the command panicked: see the broker's log")));
        writer.write_all(&encode(&Response::new(id, result))).await?;
    }
    Ok(())
}

/// A client that has only closed its sending side still waits for the answer.
async fn hung_up(stream: &UnixStream) {
    loop {
        tokio::time::sleep(Duration::from_millis(250)).await;
        if stream.ready(tokio::io::Interest::WRITABLE).await.map_or(true, |ready| ready.is_write_closed()) {
            return;
        }
    }
}
