//! The signature that GitHub, Meta and many others put on a webhook.

use ring::hmac;
use secrecy::{ExposeSecret, SecretString};

pub struct Key(hmac::Key);

impl Key {
    pub fn new(secret: &SecretString) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret.expose_secret().as_bytes()))
    }

    /// `signature` is the HMAC-SHA256 of the body in hex, with or without `sha256=` before it.
    pub fn signed(&self, body: &[u8], signature: &str) -> bool {
        let digits = signature.strip_prefix("sha256=").unwrap_or(signature);
        hex::decode(digits).is_ok_and(|tag| hmac::verify(&self.0, body, &tag).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_example_in_githubs_documentation() {
        let key = Key::new(&"It's a Secret to Everybody".into());
        let signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17";
        assert!(key.signed(b"Hello, World!", signature));
        assert!(!key.signed(b"Hello, World?", signature));
        for bad in ["", "sha256=", "sha256=757107ea", "sha256=界"] {
            assert!(!key.signed(b"Hello, World!", bad), "{bad}");
        }
    }
}
