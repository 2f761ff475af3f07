//! A small record, such as a cursor, that an adapter keeps across restarts.

use std::{
    io::{self, Write},
    marker::PhantomData,
    path::PathBuf,
};

use nacelle_actors::{adapter::Failure, blocking, store::files};
use serde::{Serialize, de::DeserializeOwned};

const FILE: &str = "state.json";

/// A cursor means nothing to another account, so each record is kept with the name of its own.
pub struct State<T> {
    folder: PathBuf,
    record: PhantomData<fn() -> T>,
}

impl<T> State<T> {
    pub(super) fn in_folder(folder: PathBuf) -> Self {
        Self { folder, record: PhantomData }
    }

    fn failure(&self, error: impl std::fmt::Display) -> Failure {
        Failure::transient(format!("{}: {error}", self.folder.join(FILE).display()))
    }
}

impl<T: Serialize + DeserializeOwned> State<T> {
    /// `None` if nothing usable was saved for this account.
    pub async fn load(&self, account: &str) -> Result<Option<T>, Failure> {
        let bytes = match tokio::fs::read(self.folder.join(FILE)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|error| self.failure(error))?,
        };
        match serde_json::from_slice::<(String, T)>(&bytes) {
            Ok((owner, record)) => Ok((owner == account).then_some(record)),
            Err(error) => {
                tracing::warn!("starting afresh: {}", self.failure(error));
                Ok(None)
            }
        }
    }

    /// Replaces the record, all or nothing. It is on disk when this returns.
    pub async fn save(&self, account: &str, record: &T) -> Result<(), Failure> {
        let bytes = serde_json::to_vec(&(account, record)).map_err(|error| self.failure(error))?;
        let folder = self.folder.clone();
        let replace = move || {
            files::create_dir(&folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
            draft.write_all(&bytes)?;
            draft.as_file().sync_all()?;
            draft.persist(folder.join(FILE))?;
            files::sync_dir(&folder)
        };
        blocking(replace).await.map_err(|error| self.failure(error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_record_is_read_back_only_for_its_account() {
        let dir = tempfile::tempdir().unwrap();
        let state = State::<u64>::in_folder(dir.path().join("channels/bot"));
        assert_eq!(state.load("old").await, Ok(None));
        state.save("old", &9000).await.unwrap();
        assert_eq!(state.load("old").await, Ok(Some(9000)));
        assert_eq!(state.load("new").await, Ok(None));
        std::fs::write(state.folder.join(FILE), "[\"old\", 9").unwrap();
        assert_eq!(state.load("old").await, Ok(None));
    }
}
