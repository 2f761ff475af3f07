//! Real servers, on loopback.

use std::{
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use crate::harness::until;

pub const PEERS: &str = "/usr/local/lib/nacelle-peers";

/// The shell ends the server and removes its folder when its input closes, so a server also ends
/// with a test that is killed, and can be kept in a static.
const WATCH: &str = r#""$@" >log 2>&1 & read -r _; kill $!; wait; rm -rf "$PWD""#;

pub struct Daemon {
    pub folder: PathBuf,
    watcher: Option<Child>,
}

/// Below the range from which the kernel picks, so no connection takes one before its server does.
pub fn free_port() -> u16 {
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(10_000..32_000)).find(is_free).unwrap()
}

impl Daemon {
    /// Only its folder, which is open to the users that servers change to.
    pub fn prepare() -> Self {
        let folder = tempfile::tempdir().unwrap().keep();
        std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o777)).unwrap();
        Self { folder, watcher: None }
    }

    pub fn write(&self, name: &str, text: &str) -> String {
        std::fs::write(self.folder.join(name), text).unwrap();
        self.folder.join(name).to_str().unwrap().to_owned()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }

    pub async fn run(mut self, command: &[&str], port: u16) -> Self {
        assert!(std::fs::exists(command[0]).unwrap(), "{} is missing: see .ci/peers", command[0]);
        let mut shell = Command::new("sh");
        shell.args(["-c", WATCH, "sh"]).args(command).current_dir(&self.folder);
        self.watcher =
            Some(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        until(command[0], async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        self
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- a server's log ---\n{}", self.log());
        }
        // Waiting closes its input first.
        self.watcher.iter_mut().for_each(|watcher| _ = watcher.wait());
    }
}
