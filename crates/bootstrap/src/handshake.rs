//! The handshake of every connection: a challenge and a response, by which both ends prove that they know the
//! listener's secret without sending it.
//!
//! ```text
//! listener -> caller   greeting: magic, listener id, version, nonce
//! caller -> listener   hello:    version, rank, size, token, nonce, MAC of the greeting and of the rest
//! ```
//!
//! The MAC is keyed BLAKE3. Each direction then has a keystream that is derived from the same input. It hides
//! the messages that follow, since they carry other listeners' secrets. The listener proves itself with the
//! first bytes of its keystream.

use allfold_core::Result;

use crate::address::{BootstrapAddress, MAGIC, VERSION, check_version, random_bytes};

const NONCE_BYTES: usize = 16;
const MAC_BYTES: usize = blake3::OUT_LEN;
/// The bytes of a hello that come before its MAC.
pub(crate) const CLAIM_BYTES: usize = 4 * 8 + NONCE_BYTES;

/// The part of a greeting that every version has: the magic, the listener id and the version.
pub(crate) const GREETING_PREFIX_BYTES: usize = MAGIC.len() + 8 + 2;
pub(crate) const GREETING_BYTES: usize = GREETING_PREFIX_BYTES + NONCE_BYTES;
pub(crate) const HELLO_BYTES: usize = CLAIM_BYTES + MAC_BYTES;

pub(crate) type Greeting = [u8; GREETING_BYTES];

/// How the greetings of this listener begin, in any version.
pub(crate) fn greeting_name(listener_id: u64) -> Vec<u8> {
    [&MAGIC[..], &listener_id.to_le_bytes()].concat()
}

/// A greeting with a new nonce.
pub(crate) fn greeting(listener_id: u64) -> Result<Greeting> {
    let bytes =
        [&greeting_name(listener_id)[..], &VERSION.to_le_bytes(), &random_bytes::<NONCE_BYTES>()?].concat();
    Ok(bytes.try_into().expect("these are its parts"))
}

/// Who the caller is.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hello {
    pub rank: usize,
    pub size: usize,
}

/// What a listener learns from a valid hello.
pub(crate) struct Admitted {
    pub hello: Hello,
    pub token: u64,
    pub keystreams: Keystreams,
}

/// One end's keystreams.
#[derive(Debug)]
pub(crate) struct Keystreams {
    pub outgoing: Keystream,
    pub incoming: Keystream,
}

#[derive(Debug)]
pub(crate) struct Keystream(blake3::OutputReader);

impl Keystream {
    /// Encrypts or decrypts the next `bytes` of the stream.
    pub(crate) fn apply(&mut self, bytes: &mut [u8]) {
        let mut key = [0; 1024];
        for piece in bytes.chunks_mut(key.len()) {
            self.0.fill(&mut key[..piece.len()]);
            for (byte, key) in piece.iter_mut().zip(key) {
                *byte ^= key;
            }
        }
    }
}

/// A keyed hash of the handshake, for one `purpose`.
fn keyed_hash(purpose: &str, secret: &[u8; 16], greeting: &Greeting, claim: &[u8]) -> blake3::Hasher {
    let mut hasher = blake3::Hasher::new_keyed(&blake3::derive_key(purpose, secret));
    hasher.update(greeting).update(claim);
    hasher
}

fn mac(secret: &[u8; 16], greeting: &Greeting, claim: &[u8]) -> blake3::Hash {
    keyed_hash("allfold hello", secret, greeting, claim).finalize()
}

/// The keystreams from the caller and from the listener.
pub(crate) fn keystreams(secret: &[u8; 16], greeting: &Greeting, claim: &[u8]) -> [Keystream; 2] {
    ["allfold caller stream", "allfold listener stream"]
        .map(|purpose| Keystream(keyed_hash(purpose, secret, greeting, claim).finalize_xof()))
}

impl Hello {
    /// The caller's response to `greeting`, and its keystreams.
    pub(crate) fn respond(self, to: &BootstrapAddress, greeting: &Greeting) -> Result<(Vec<u8>, Keystreams)> {
        let words = [VERSION.into(), self.rank as u64, self.size as u64, to.token].map(u64::to_le_bytes);
        let claim = [words.as_flattened(), &random_bytes::<NONCE_BYTES>()?].concat();
        let [outgoing, incoming] = keystreams(&to.secret, greeting, &claim);
        Ok((
            [&claim[..], mac(&to.secret, greeting, &claim).as_bytes()].concat(),
            Keystreams { outgoing, incoming },
        ))
    }

    /// Checks the response to `greeting`. `None` means that the caller does not know `secret`.
    pub(crate) fn verify(
        bytes: &[u8; HELLO_BYTES],
        secret: &[u8; 16],
        greeting: &Greeting,
    ) -> Option<Result<Admitted>> {
        let (claim, claimed_mac) = bytes.split_last_chunk::<MAC_BYTES>()?;
        // The comparison takes the same time however many bytes match.
        if mac(secret, greeting, claim) != *claimed_mac {
            return None;
        }
        let [version, rank, size, token] = claim.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        let [incoming, outgoing] = keystreams(secret, greeting, claim);
        let hello = Self { rank: rank as usize, size: size as usize };
        let admitted = Admitted { hello, token, keystreams: Keystreams { outgoing, incoming } };
        Some(check_version(version as u16, format_args!("rank {rank}")).map(|()| admitted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_hides_the_secret_and_is_valid_only_unchanged_and_for_its_own_greeting() {
        let address = BootstrapAddress::random().unwrap().with_token(9);
        let [first, second] = [(); 2].map(|()| greeting(address.listener_id).unwrap());
        let (bytes, _) = Hello { rank: 3, size: 5 }.respond(&address, &first).unwrap();
        let bytes: [u8; HELLO_BYTES] = bytes.try_into().unwrap();
        assert!(!bytes.windows(8).any(|window| address.secret.starts_with(window)));

        let admitted = Hello::verify(&bytes, &address.secret, &first).unwrap().unwrap();
        assert_eq!((admitted.hello.rank, admitted.hello.size, admitted.token), (3, 5, 9));
        assert!(Hello::verify(&bytes, &address.secret, &second).is_none());
        assert!(Hello::verify(&bytes, &[0; 16], &first).is_none());
        for index in 0..HELLO_BYTES {
            let mut changed = bytes;
            changed[index] ^= 1;
            assert!(Hello::verify(&changed, &address.secret, &first).is_none());
        }
    }
}
