//! The gateway's own errors, in the shape that a client of each API expects.

use http::{HeaderValue, Response, StatusCode};
use nacelle_schema::{Code, Error, link::Api};
use serde_json::json;

use crate::gateway::body::{self, Body};

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, message: String) -> Self {
        Self { status, message }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message.into())
    }

    pub fn into_response(self, api: Api) -> Response<Body> {
        let Self { status, message } = self;
        let kind = match status.as_u16() {
            401 => "authentication_error",
            402 => "billing_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let error = match api {
            Api::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
            Api::OpenAi => json!({"error": {"message": message, "type": kind, "param": null, "code": null}}),
        };
        let mut response = body::answer(status, "application/json", error.to_string());
        if status.is_client_error() {
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.code {
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Invalid => StatusCode::BAD_REQUEST,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error.message)
    }
}
