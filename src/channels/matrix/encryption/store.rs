//! The device's keys on disk.
//!
//! The SDK's SQLite store links another SQLite than the broker's, so this wraps its store in memory
//! and writes down what cannot be had again. Device lists are fetched anew after a restart, and each
//! room gets a new outgoing key.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    path::PathBuf,
};

use async_trait::async_trait;
use matrix_sdk_crypto::{
    Account, CryptoStoreError, DeviceData, GossipRequest, SecretInfo, Session, TrackedUser, UserIdentityData,
    olm::{
        Curve25519PublicKey, InboundGroupSession, OlmMessageHash, OutboundGroupSession,
        PrivateCrossSigningIdentity, SenderDataType,
    },
    store::{
        CryptoStore, MemoryStore, Result,
        types::{
            BackupKeys, Changes, DehydratedDeviceKey, PendingChanges, RoomKeyCounts, RoomKeyWithheldEntry,
            RoomPendingKeyBundleDetails, RoomSettings, StoredRoomKeyBundleData,
        },
    },
};
use nacelle_actors::adapter::Failure;
use ruma::{DeviceId, OwnedDeviceId, RoomId, TransactionId, UserId, events::secret::request::SecretName};
use secrecy::zeroize::Zeroizing;
use serde::{Deserialize, Serialize};
use serde_json::{from_str, to_string};
use tokio::sync::Mutex;

use crate::channels::state::State;

/// The bot reads no history, so it needs only the keys that are still in use.
const MAX_ROOM_KEYS: usize = 2000;

/// Each value is one of the library's pickles.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Pickles {
    account: Option<String>,
    identity: Option<String>,
    sessions: BTreeMap<String, String>,
    /// Oldest first, each with its id.
    room_keys: Vec<(String, String)>,
}

pub struct KeyStore {
    memory: MemoryStore,
    state: State<Pickles>,
    device: String,
    saved: Mutex<Pickles>,
}

impl fmt::Debug for KeyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeyStore").field(&self.device).finish()
    }
}

impl KeyStore {
    pub async fn open(folder: PathBuf, device: String) -> Result<Self, Failure> {
        let state = State::in_folder(folder);
        let saved: Pickles = state.load(&device).await?.unwrap_or_default();
        // The cause may quote a key.
        let unreadable = |_| Failure::permanent("the saved encryption keys cannot be read: log in again");
        let memory = restore(&saved).await.map_err(unreadable)?;
        Ok(Self { memory, state, device, saved: Mutex::new(saved) })
    }

    async fn save(&self, saved: &mut Pickles, changed: Pickles) -> Result<()> {
        if changed != *saved {
            self.state.save(&self.device, &changed).await.map_err(CryptoStoreError::backend)?;
            *saved = changed;
        }
        Ok(())
    }
}

async fn restore(saved: &Pickles) -> anyhow::Result<MemoryStore> {
    let (memory, mut changes) = (MemoryStore::new(), Changes::default());
    let Some(account) = &saved.account else { return Ok(memory) };
    let account = Account::from_pickle(from_str(account)?)?;
    let device = DeviceData::from_account(&account);
    for session in saved.sessions.values() {
        changes.sessions.push(Session::from_pickle(device.as_device_keys().clone(), from_str(session)?)?);
    }
    for (_, key) in &saved.room_keys {
        changes.inbound_group_sessions.push(InboundGroupSession::from_pickle(from_str(key)?)?);
    }
    if let Some(identity) = &saved.identity {
        changes.private_identity = Some(PrivateCrossSigningIdentity::from_pickle(from_str(identity)?)?);
    }
    changes.devices.new.push(device);
    memory.save_pending_changes(PendingChanges { account: Some(account) }).await?;
    memory.save_changes(changes).await?;
    Ok(memory)
}

impl Pickles {
    async fn add_room_keys(&mut self, keys: &[InboundGroupSession]) -> Result<()> {
        for key in keys {
            let id = format!("{} {}", key.room_id(), key.session_id());
            self.room_keys.retain(|(other, _)| *other != id);
            self.room_keys.push((id, to_string(&key.pickle().await)?));
        }
        self.room_keys.drain(..self.room_keys.len().saturating_sub(MAX_ROOM_KEYS));
        Ok(())
    }
}

/// Three calls write to disk. Those listed go to the store in memory as they are.
macro_rules! key_store {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[async_trait]
        impl CryptoStore for KeyStore {
            type Error = CryptoStoreError;

            async fn save_changes(&self, changes: Changes) -> Result<()> {
                let mut saved = self.saved.lock().await;
                let mut changed = saved.clone();
                for session in &changes.sessions {
                    changed.sessions.insert(session.session_id().to_owned(), to_string(&session.pickle().await)?);
                }
                if let Some(identity) = &changes.private_identity {
                    changed.identity = Some(to_string(&identity.pickle().await)?);
                }
                changed.add_room_keys(&changes.inbound_group_sessions).await?;
                self.save(&mut saved, changed).await?;
                Ok(self.memory.save_changes(changes).await?)
            }

            async fn save_pending_changes(&self, changes: PendingChanges) -> Result<()> {
                let Some(account) = &changes.account else { return Ok(()) };
                let mut saved = self.saved.lock().await;
                let changed = Pickles { account: Some(to_string(&account.pickle())?), ..saved.clone() };
                self.save(&mut saved, changed).await?;
                Ok(self.memory.save_pending_changes(changes).await?)
            }

            async fn save_inbound_group_sessions(&self, keys: Vec<InboundGroupSession>, _: Option<&str>) -> Result<()> {
                self.save_changes(Changes { inbound_group_sessions: keys, ..Changes::default() }).await
            }

            $(async fn $name(&self, $($argument: $type),*) -> Result<$result> {
                Ok(self.memory.$name($($argument),*).await?)
            })*
        }
    };
}

key_store! {
    load_account() -> Option<Account>;
    load_identity() -> Option<PrivateCrossSigningIdentity>;
    get_sessions(key: &str) -> Option<Vec<Session>>;
    get_inbound_group_session(room: &RoomId, id: &str) -> Option<InboundGroupSession>;
    get_withheld_info(room: &RoomId, id: &str) -> Option<RoomKeyWithheldEntry>;
    get_withheld_sessions_by_room_id(room: &RoomId) -> Vec<RoomKeyWithheldEntry>;
    get_inbound_group_sessions() -> Vec<InboundGroupSession>;
    inbound_group_session_counts(backup: Option<&str>) -> RoomKeyCounts;
    get_inbound_group_sessions_by_room_id(room: &RoomId) -> Vec<InboundGroupSession>;
    get_inbound_group_sessions_for_device_batch(
        key: Curve25519PublicKey, kind: SenderDataType, after: Option<String>, limit: usize
    ) -> Vec<InboundGroupSession>;
    inbound_group_sessions_for_backup(backup: &str, limit: usize) -> Vec<InboundGroupSession>;
    mark_inbound_group_sessions_as_backed_up(backup: &str, keys: &[(&RoomId, &str)]) -> ();
    reset_backup_state() -> ();
    load_backup_keys() -> BackupKeys;
    load_dehydrated_device_pickle_key() -> Option<DehydratedDeviceKey>;
    delete_dehydrated_device_pickle_key() -> ();
    get_outbound_group_session(room: &RoomId) -> Option<OutboundGroupSession>;
    load_tracked_users() -> Vec<TrackedUser>;
    save_tracked_users(users: &[(&UserId, bool)]) -> ();
    get_device(user: &UserId, device: &DeviceId) -> Option<DeviceData>;
    get_user_devices(user: &UserId) -> HashMap<OwnedDeviceId, DeviceData>;
    get_own_device() -> DeviceData;
    get_user_identity(user: &UserId) -> Option<UserIdentityData>;
    is_message_known(hash: &OlmMessageHash) -> bool;
    get_outgoing_secret_requests(id: &TransactionId) -> Option<GossipRequest>;
    get_secret_request_by_info(info: &SecretInfo) -> Option<GossipRequest>;
    get_unsent_secret_requests() -> Vec<GossipRequest>;
    delete_outgoing_secret_requests(id: &TransactionId) -> ();
    get_secrets_from_inbox(name: &SecretName) -> Vec<Zeroizing<String>>;
    delete_secrets_from_inbox(name: &SecretName) -> ();
    get_room_settings(room: &RoomId) -> Option<RoomSettings>;
    get_received_room_key_bundle_data(room: &RoomId, user: &UserId) -> Option<StoredRoomKeyBundleData>;
    get_pending_key_bundle_details_for_room(room: &RoomId) -> Option<RoomPendingKeyBundleDetails>;
    get_all_rooms_pending_key_bundles() -> Vec<RoomPendingKeyBundleDetails>;
    has_downloaded_all_room_keys(room: &RoomId) -> bool;
    get_custom_value(key: &str) -> Option<Vec<u8>>;
    set_custom_value(key: &str, value: Vec<u8>) -> ();
    remove_custom_value(key: &str) -> ();
    try_take_leased_lock(duration_ms: u32, key: &str, holder: &str) -> Option<u64>;
    next_batch_token() -> Option<String>;
    close() -> ();
    reopen() -> ();
    get_size() -> Option<usize>;
}
