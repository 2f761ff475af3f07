//! Keeps a server from handing a secret back to the sandbox, as an error page or an echo can.

use std::io;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, HeaderValue};
use memchr::memmem;
use secrecy::{ExposeSecret, SecretString};

/// Overwrites each secret with as many asterisks, so that declared lengths stay true.
#[derive(Default)]
pub struct Mask {
    secrets: Vec<SecretString>,
    /// The end of the last chunk, which the next could complete to a secret.
    held: Bytes,
}

impl Mask {
    pub fn of(secrets: impl IntoIterator<Item = SecretString>) -> Self {
        Self { secrets: secrets.into_iter().collect(), held: Bytes::new() }
    }

    fn needles(&self) -> impl Iterator<Item = &[u8]> {
        self.secrets.iter().map(|secret| secret.expose_secret().as_bytes())
    }

    pub fn whole(&self, bytes: Bytes) -> Bytes {
        let found = self
            .needles()
            .flat_map(|needle| memmem::find_iter(&bytes, needle).map(|at| at..at + needle.len()));
        let found: Vec<_> = found.collect();
        if found.is_empty() {
            return bytes;
        }
        let mut masked = Vec::from(bytes);
        found.into_iter().for_each(|span| masked[span].fill(b'*'));
        masked.into()
    }

    pub fn headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let masked = self.whole(Bytes::copy_from_slice(value.as_bytes()));
            *value = HeaderValue::from_maybe_shared(masked).expect("an asterisk is valid in any header");
        }
    }

    /// Passes each chunk on at once, except for an end that is the start of a secret.
    pub fn stream(
        self,
        chunks: impl Stream<Item = io::Result<Bytes>> + Send + Unpin,
    ) -> impl Stream<Item = io::Result<Bytes>> + Send {
        stream::unfold(Some((self, chunks)), |state| async {
            let (mut mask, mut chunks) = state?;
            match chunks.next().await {
                Some(chunk) => Some((chunk.map(|chunk| mask.push(chunk)), Some((mask, chunks)))),
                None => (!mask.held.is_empty()).then_some((Ok(mask.held), None)),
            }
        })
    }

    fn push(&mut self, chunk: Bytes) -> Bytes {
        let joined = if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let mut bytes = self.whole(joined);
        let begun =
            |needle: &[u8]| (1..needle.len()).rev().find(|&length| bytes.ends_with(&needle[..length]));
        let begun = self.needles().filter_map(begun).max().unwrap_or(0);
        self.held = bytes.split_off(bytes.len() - begun);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use futures_util::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn a_secret_is_masked_wherever_the_chunks_are_cut() {
        let text = b"ab abab-key ababab-key other-one aba";
        for size in 1..=text.len() {
            let mask = Mask::of(["abab-key".into(), "other-one".into()]);
            let chunks = stream::iter(text.chunks(size).map(|chunk| Ok(Bytes::from_static(chunk))));
            let masked: Vec<_> = mask.stream(chunks).try_collect().await.unwrap();
            assert_eq!(masked.concat(), b"ab ******** ab******** ********* aba", "chunks of {size}");
        }
    }

    #[test]
    fn a_complete_event_is_not_held_back() {
        assert_eq!(Mask::of(["sk-secret".into()]).push("data: sk-\n\n".into()), "data: sk-\n\n");
    }
}
