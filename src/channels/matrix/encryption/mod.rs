//! End-to-end encryption. All of the cryptography is `matrix-sdk-crypto`'s; this carries its requests.

mod requests;
mod store;

use std::{
    io::{Cursor, Read},
    ops::Deref,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use matrix_sdk_crypto::{
    AttachmentDecryptor, AttachmentEncryptor, DecryptionSettings, EncryptionSettings, EncryptionSyncChanges,
    MegolmError, OlmMachine, TrustRequirement,
};
use nacelle_actors::{adapter::Failure, blocking, channel::Intake};
use ruma::{OwnedDeviceId, OwnedUserId, RoomId, UserId, serde::Raw};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::store::KeyStore;
use super::{
    api::{Api, each, required},
    events::Decryption,
    room::Room,
};

pub const UNREADABLE: &str = "This bot could not decrypt a message, because it did not get the key. Send it \
    again. If that fails too, let your client send to unverified sessions.";

/// Nobody can compare emoji with a bot, so it takes each device that a member's homeserver lists.
const TRUST: DecryptionSettings =
    DecryptionSettings { sender_device_trust_requirement: TrustRequirement::Untrusted };

pub struct Encryption {
    api: Arc<Api>,
    machine: OlmMachine,
    /// The library needs its requests to be sent by one task at a time.
    turn: Mutex<()>,
}

fn failure(error: impl std::fmt::Display) -> Failure {
    Failure::transient(format!("encryption: {error}"))
}

/// What is missing or malformed counts as nothing, so that it does not hold up the cursor.
fn field<T: DeserializeOwned + Default>(value: &Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

fn raw<T>(value: &Value) -> Result<Raw<T>, Failure> {
    serde_json::value::to_raw_value(value).map(Raw::from_json).map_err(failure)
}

impl Encryption {
    /// `me` is the answer to `whoami`.
    pub async fn open(api: Arc<Api>, me: &Value, folder: &Path) -> Result<Self, Failure> {
        let user = UserId::parse(required(me, "user_id")?).map_err(Failure::permanent)?;
        let device = OwnedDeviceId::from(required(me, "device_id")?);
        let store = KeyStore::open(folder.join("keys"), format!("{user} {device}")).await?;
        let machine = OlmMachine::with_store(&user, &device, store, None).await.map_err(failure)?;
        Ok(Self { api, machine, turn: Mutex::new(()) })
    }

    /// Makes the device's keys known, and signs them, since clients keep their keys from a device
    /// that its own account has not signed.
    pub async fn publish(&self, intake: &Intake) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
        let (user, device) = (self.machine.user_id().as_str(), self.machine.device_id().as_str());
        let known = self.post(&["keys", "query"], json!({ "device_keys": { user: [] } })).await?;
        let listed = &known["device_keys"][user][device];
        let own_key = self.machine.identity_keys().ed25519.to_base64();
        if listed["keys"][format!("ed25519:{device}")].as_str().is_some_and(|key| key != own_key) {
            return Err(Failure::permanent(format!(
                "the token's device has the encryption keys of another program: log in again, and put the \
                 new token in {}",
                self.api.settings.token_env
            )));
        }
        self.flush().await?;
        if listed["signatures"][user].as_object().is_some_and(|signatures| signatures.len() > 1) {
            return Ok(());
        }
        let is_ours = self.machine.cross_signing_status().await.is_complete();
        let signed = match is_ours || known["master_keys"][user].is_null() {
            true => self.sign_device().await,
            false => Err(Failure::permanent("its account has an identity from another client")),
        };
        if let Err(why) = signed {
            let remedy = "Some clients will not talk to it: use an account that no other client has used";
            intake
                .report("identity", Some(&format!("the bot's device is not signed, since {why}. {remedy}")));
        }
        Ok(())
    }

    /// The keys that came with a sync are on disk when this returns.
    pub async fn receive(&self, sync: &Value) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
        let fallback_keys: Option<Vec<_>> = field(&sync["device_unused_fallback_key_types"]);
        let changes = EncryptionSyncChanges {
            to_device_events: each(&sync["to_device"]["events"]).iter().map(raw).collect::<Result<_, _>>()?,
            changed_devices: &field(&sync["device_lists"]),
            one_time_keys_counts: &field(&sync["device_one_time_keys_count"]),
            unused_fallback_keys: fallback_keys.as_deref(),
            next_batch_token: None,
        };
        self.machine.receive_sync_changes(changes, &TRUST).await.map_err(failure)?;
        // They are made again after the next sync, and must not hold up this one's messages.
        self.flush().await.unwrap_or_else(|failure| tracing::warn!("cannot exchange keys: {failure}"));
        Ok(())
    }

    pub async fn decrypt(&self, room: &str, event: &Value) -> Result<Decryption, Failure> {
        let Ok(room) = RoomId::parse(room) else { return Ok(Decryption::Failed { key_may_come: false }) };
        match self.machine.decrypt_room_event(&raw(event)?, &room, &TRUST).await {
            Ok(clear) => {
                serde_json::from_str(clear.event.json().get()).map(Decryption::Clear).map_err(failure)
            }
            Err(MegolmError::Store(error)) => Err(failure(error)),
            Err(error) => {
                Ok(Decryption::Failed { key_may_come: matches!(error, MegolmError::MissingRoomKey(None)) })
            }
        }
    }

    /// Gives the room's key to each member's devices first.
    pub async fn encrypt(
        &self,
        id: &str,
        room: &Room,
        kind: &str,
        content: &Value,
    ) -> Result<Value, Failure> {
        let _turn = self.turn.lock().await;
        let id = RoomId::parse(id).map_err(Failure::permanent)?;
        let members: Vec<OwnedUserId> = room.members.keys().filter_map(|user| user.parse().ok()).collect();
        let members = || members.iter().map(Deref::deref);
        self.machine.update_tracked_users(members()).await.map_err(failure)?;
        self.flush().await?;
        if let Some((request, claim)) = self.machine.get_missing_sessions(members()).await.map_err(failure)? {
            self.claim(&request, &claim).await?;
        }
        for request in self.machine.share_room_key(&id, members(), rotation(room)).await.map_err(failure)? {
            self.to_device(&request.txn_id, &request).await?;
        }
        let sealed = self.machine.encrypt_room_event_raw(&id, kind, &raw(content)?).await.map_err(failure)?;
        serde_json::to_value(sealed.content).map_err(failure)
    }
}

fn rotation(room: &Room) -> EncryptionSettings {
    let asked = |key: &str| room.encryption.as_ref()?[key].as_u64();
    let usual = EncryptionSettings::default();
    EncryptionSettings {
        rotation_period: asked("rotation_period_ms").map_or(usual.rotation_period, Duration::from_millis),
        rotation_period_msgs: asked("rotation_period_msgs").unwrap_or(usual.rotation_period_msgs),
        ..usual
    }
}

/// Of a room that the bot makes.
pub fn initial_state() -> Vec<Value> {
    vec![
        json!({ "type": "m.room.encryption", "state_key": "", "content": { "algorithm": "m.megolm.v1.aes-sha2" } }),
    ]
}

/// The bytes to upload, and what decrypts them.
pub async fn encrypt_file(path: PathBuf) -> Result<(Vec<u8>, Value), Failure> {
    let encrypt = move || {
        let (mut file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
        let mut encryptor = AttachmentEncryptor::new(&mut file);
        encryptor.read_to_end(&mut bytes)?;
        std::io::Result::Ok((bytes, serde_json::to_value(encryptor.finish())?))
    };
    blocking(encrypt).await.map_err(Failure::unclassified)
}

pub async fn decrypt_file(bytes: Bytes, keys: Value) -> Result<Bytes, Failure> {
    let decrypt = move || {
        let (mut sealed, mut clear) = (Cursor::new(bytes), Vec::new());
        let keys = serde_json::from_str(&keys.to_string()).ok()?;
        AttachmentDecryptor::new(&mut sealed, keys).ok()?.read_to_end(&mut clear).ok()?;
        Some(clear.into())
    };
    blocking(decrypt).await.ok_or_else(|| Failure::permanent("its key or checksum does not match it"))
}
