//! One broker per home.

use std::{
    fs::{File, TryLockError},
    io::Write,
};

use nacelle_actors::home::Home;
use nacelle_schema::{Result, refuse};

/// The kernel releases it however the process ends.
pub struct Lock(File);

impl Lock {
    /// A `Conflict` names the holder.
    pub fn take(home: &Home) -> Result<Self> {
        let root = home.root().display();
        if !home.settings().try_exists()? {
            refuse!(
                NotFound,
                "there is no Nacelle home at {root}: run `ncl init`, or name another with --home"
            );
        }
        let path = home.root().join("ncl.lock");
        let mut lock = Self(File::options().create(true).append(true).open(&path)?);
        match lock.0.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) => {
                let holder = std::fs::read_to_string(&path)?;
                refuse!(
                    Conflict,
                    "a broker is already running on {root} (pid {}): stop it, or use another --home",
                    holder.trim()
                );
            }
        }
        // The pid only helps a message, so a full disk need not stop the start.
        let _ = lock.0.set_len(0).and_then(|()| writeln!(lock.0, "{}", std::process::id()));
        Ok(lock)
    }
}
