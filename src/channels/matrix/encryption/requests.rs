//! The library's requests to the homeserver, and the answers that it needs back.

use matrix_sdk_crypto::types::requests::{
    AnyIncomingResponse, AnyOutgoingRequest, OutgoingRequest, ToDeviceRequest,
};
use nacelle_actors::adapter::Failure;
use reqwest::Method;
use ruma::{
    TransactionId,
    api::{
        IncomingResponse,
        client::{
            keys::{claim_keys, get_keys, upload_keys, upload_signatures},
            to_device::send_event_to_device,
        },
    },
};
use serde_json::{Value, json};

use super::{Encryption, failure};

impl Encryption {
    pub(super) async fn post(&self, path: &[&str], mut body: Value) -> Result<Value, Failure> {
        body.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        self.api.send(Method::POST, path, &body).await
    }

    async fn answered<R: IncomingResponse>(&self, id: &TransactionId, answer: Value) -> Result<(), Failure>
    where
        for<'a> &'a R: Into<AnyIncomingResponse<'a>>,
    {
        let response = R::try_from_http_response(http::Response::new(answer.to_string())).map_err(failure)?;
        self.machine.mark_request_as_sent(id, &response).await.map_err(failure)
    }

    /// Sends all that the library has waiting.
    pub(super) async fn flush(&self) -> Result<(), Failure> {
        for request in self.machine.outgoing_requests().await.map_err(failure)? {
            self.send(&request).await?;
        }
        Ok(())
    }

    async fn send(&self, request: &OutgoingRequest) -> Result<(), Failure> {
        let id = request.request_id();
        match request.request() {
            AnyOutgoingRequest::KeysUpload(keys) => {
                let body = json!({
                    "device_keys": keys.device_keys,
                    "one_time_keys": keys.one_time_keys,
                    "fallback_keys": keys.fallback_keys,
                });
                self.answered::<upload_keys::v3::Response>(id, self.post(&["keys", "upload"], body).await?)
                    .await
            }
            AnyOutgoingRequest::KeysQuery(query) => {
                let answer =
                    self.post(&["keys", "query"], json!({ "device_keys": query.device_keys })).await?;
                self.answered::<get_keys::v3::Response>(id, answer).await
            }
            AnyOutgoingRequest::KeysClaim(claim) => self.claim(id, claim).await,
            AnyOutgoingRequest::ToDeviceRequest(request) => self.to_device(id, request).await,
            AnyOutgoingRequest::SignatureUpload(signatures) => {
                self.answered::<upload_signatures::v3::Response>(
                    id,
                    self.upload_signatures(signatures).await?,
                )
                .await
            }
            // Only a verification in a room makes these, and the bot takes part in none.
            AnyOutgoingRequest::RoomMessage(_) => Ok(()),
        }
    }

    pub(super) async fn claim(
        &self,
        id: &TransactionId,
        claim: &claim_keys::v3::Request,
    ) -> Result<(), Failure> {
        let answer = self.post(&["keys", "claim"], json!({ "one_time_keys": claim.one_time_keys })).await?;
        self.answered::<claim_keys::v3::Response>(id, answer).await
    }

    pub(super) async fn to_device(
        &self,
        id: &TransactionId,
        request: &ToDeviceRequest,
    ) -> Result<(), Failure> {
        let path = ["sendToDevice", &request.event_type.to_string(), request.txn_id.as_str()];
        let answer = self.api.send(Method::PUT, &path, &json!({ "messages": request.messages })).await?;
        self.answered::<send_event_to_device::v3::Response>(id, answer).await
    }

    async fn upload_signatures(&self, request: &upload_signatures::v3::Request) -> Result<Value, Failure> {
        self.post(&["keys", "signatures", "upload"], json!(request.signed_keys)).await
    }

    /// An account's first identity needs no password.
    pub(super) async fn sign_device(&self) -> Result<(), Failure> {
        let requests = self.machine.bootstrap_cross_signing(false).await.map_err(failure)?;
        if let Some(request) = &requests.upload_keys_req {
            self.send(request).await?;
        }
        let keys = requests.upload_signing_keys_req;
        let body = json!({
            "master_key": keys.master_key,
            "self_signing_key": keys.self_signing_key,
            "user_signing_key": keys.user_signing_key,
        });
        self.post(&["keys", "device_signing", "upload"], body).await?;
        self.upload_signatures(&requests.upload_signatures_req).await.map(drop)
    }
}
