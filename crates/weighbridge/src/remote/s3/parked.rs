//! An upload whose parts have all arrived. Any process that has this record can complete it.

use std::collections::BTreeMap;

use md5::{Digest as _, Md5};
use rusty_s3::actions::ListParts;
use serde::{Deserialize, Serialize};
use ureq::http::Method;

use super::{Bucket, Sign, if_there, signed};
use crate::error::Result;
use crate::remote::http::unexpected;
use crate::remote::retry::Tries;

/// The ETag and MD5 of each part, by its number.
pub(super) type Parts = BTreeMap<u16, (String, [u8; 16])>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Parked {
    id: String,
    parts: Parts,
}

impl Parked {
    pub(super) fn new(id: &str, parts: Parts) -> Self {
        Self { id: id.to_owned(), parts }
    }

    /// Whether the store still has exactly these parts.
    pub(crate) fn is_whole(&self, bucket: &Bucket, key: &str) -> Result<bool> {
        let (mut found, mut marker) = (Vec::new(), None);
        loop {
            let sign: Sign = &|bucket, keys| {
                let mut action = bucket.list_parts(keys, key, &self.id);
                marker.iter().for_each(|&marker| action.set_part_number_marker(marker));
                signed(&action, &[])
            };
            let Some(text) = if_there(bucket.xml(Method::GET, sign))? else { return Ok(false) };
            let page =
                ListParts::parse_response(&text).map_err(|_| unexpected("it lists no parts"))?;
            found.extend(page.parts.into_iter().map(|part| (part.number, part.etag)));
            if page.next_part_number_marker <= marker {
                let found = found.iter().map(|(number, etag)| (number, etag.trim_matches('"')));
                return Ok(
                    found.eq(self.parts.iter().map(|(n, part)| (n, part.0.trim_matches('"'))))
                );
            }
            marker = page.next_part_number_marker;
        }
    }

    /// Makes the object appear. Unless `replace`, the store refuses if one has the key by now.
    pub(crate) fn complete(&self, bucket: &Bucket, key: &str, replace: bool) -> Result<()> {
        let condition = if replace { &[][..] } else { &[("if-none-match", "*")] };
        let etags = self.parts.values().map(|(etag, _)| etag.as_str());
        let located = crate::io::locked(&bucket.located).clone();
        let body = located.complete_multipart_upload(None, key, &self.id, etags).body();
        let sign: Sign = &|bucket, keys| {
            let etags = self.parts.values().map(|(etag, _)| etag.as_str());
            signed(&bucket.complete_multipart_upload(keys, key, &self.id, etags), condition)
        };
        let mut tries = 0;
        let outcome = Tries::midway().run(&|| bucket.watch(), || {
            tries += 1;
            bucket.outcome(Method::POST, sign, condition, body.as_bytes()).map(drop)
        });
        outcome.or_else(|error| match error.rule() {
            // A store that knows no conditions is asked first instead.
            Some("remote.unimplemented") if !replace => match bucket.etag(key)? {
                Some(_) => Err(super::exists()),
                None => self.complete(bucket, key, true),
            },
            // An earlier try may have succeeded, and only its answer have been lost.
            _ if (tries > 1 || error.kind() == crate::error::ErrorKind::Cancelled)
                && self.is_there(bucket, key) =>
            {
                Ok(())
            }
            _ => Err(error),
        })
    }

    fn is_there(&self, bucket: &Bucket, key: &str) -> bool {
        let digests = self.parts.values().fold(Md5::new(), |all, (_, md5)| all.chain_update(md5));
        let hex = String::from_iter(digests.finalize().iter().map(|byte| format!("{byte:02x}")));
        let found = bucket.etag(key).ok().flatten();
        found.is_some_and(|etag| etag.trim_matches('"') == format!("{hex}-{}", self.parts.len()))
    }

    pub(crate) fn abort(&self, bucket: &Bucket, key: &str) {
        let sign: Sign =
            &|bucket, keys| signed(&bucket.abort_multipart_upload(keys, key, &self.id), &[]);
        let _ = bucket.persistently(|| bucket.call(Method::DELETE, sign, &[], None));
    }
}
