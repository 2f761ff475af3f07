//! A build without `matrix-encryption`: it reads nothing in an encrypted room, and sends nothing
//! there in the clear but the notice that says so.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use nacelle_actors::{adapter::Failure, channel::Intake};
use serde_json::Value;

use super::{api::Api, events::Decryption, room::Room};

pub const UNREADABLE: &str = "This bot cannot use encrypted rooms. Write to it in a room without encryption, \
    or have its operator build `ncl` with `--features matrix-encryption`.";

pub struct Encryption;

impl Encryption {
    pub async fn open(_: Arc<Api>, _: &Value, _: &Path) -> Result<Self, Failure> {
        Ok(Self)
    }

    pub async fn publish(&self, _: &Intake) -> Result<(), Failure> {
        Ok(())
    }

    pub async fn receive(&self, _: &Value) -> Result<(), Failure> {
        Ok(())
    }

    pub async fn decrypt(&self, _: &str, _: &Value) -> Result<Decryption, Failure> {
        Ok(Decryption::Failed { key_may_come: false })
    }

    pub async fn encrypt(&self, _: &str, _: &Room, _: &str, _: &Value) -> Result<Value, Failure> {
        Err(Failure::permanent(UNREADABLE))
    }
}

pub fn initial_state() -> Vec<Value> {
    Vec::new()
}

pub async fn encrypt_file(_: PathBuf) -> Result<(Vec<u8>, Value), Failure> {
    Err(Failure::permanent(UNREADABLE))
}

pub async fn decrypt_file(_: Bytes, _: Value) -> Result<Bytes, Failure> {
    Err(Failure::permanent(UNREADABLE))
}
