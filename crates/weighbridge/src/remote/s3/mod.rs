//! S3, and the stores that speak its protocol. `rusty-s3` signs the requests and reads the XML.
//!
//! Each try is signed anew, so no signature expires in a long job. A signed request follows no
//! redirect: a bucket in another region is asked again at that region's own endpoint.

mod instance;
mod parked;
mod publish;
mod settings;
mod upload;

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::Duration;

use regex_lite::Regex;
use rusty_s3::actions::{CreateMultipartUpload, ListObjectsV2};
use rusty_s3::{Credentials, S3Action, UrlStyle};
use ureq::http::Method;

use self::instance::Instance;
pub(crate) use self::parked::Parked;
use self::settings::Profile;
pub(crate) use self::upload::Upload;
use super::http::{Headers, unexpected};
use super::{Attempt, Failure, Http, Origin, Reply, denial, header, patience, persistently};
use crate::error::{Error, ErrorKind, Result};
use crate::io::locked;
use crate::io::remote::Watch;

const SIGNED_FOR: Duration = Duration::from_secs(900);
const LARGEST_ANSWER: u64 = 64 << 20;
/// Refusals that S3 documents as worth another try, although their status is below 500.
const PASSING_CODES: [&str; 4] =
    ["RequestTimeout", "BadDigest", "OperationAborted", "ConditionalRequestConflict"];

pub(crate) struct Bucket {
    name: String,
    http: Http,
    /// `None` for Amazon's own.
    endpoint: Option<String>,
    style: Option<UrlStyle>,
    located: Mutex<rusty_s3::Bucket>,
    keys: Option<Credentials>,
    instance: Option<Instance>,
    watch: OnceLock<Watch>,
}

/// What lies directly under a prefix, by names without it.
#[derive(Default)]
pub(crate) struct Contents {
    /// With each one's length and ETag, if the store gives them.
    pub(crate) files: Vec<(String, Option<(u64, String)>)>,
    /// Each ends in `/`.
    pub(crate) folders: Vec<String>,
}

/// Makes a signed address.
type Sign<'a> = &'a dyn Fn(&rusty_s3::Bucket, Option<&Credentials>) -> String;

impl Bucket {
    /// The bucket and the key of what follows `s3://`.
    pub(crate) fn at(address: &str) -> Result<(Arc<Self>, &str)> {
        let (name, key) = address.split_once('/').unwrap_or((address, ""));
        let is_name =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        // An address with such a segment would name another key.
        let is_dotted = address.split('/').any(|segment| matches!(segment, "." | ".."));
        if name.is_empty() || !is_name || is_dotted {
            // It is not quoted, since it may have a password in it.
            return Err(Error::invalid("this is no address on S3")
                .with_rule("s3.address")
                .with_hint("write s3://BUCKET/KEY, and set any credentials in the environment"));
        }
        let profile = Profile::from_environment()?;
        let (endpoint, keys) = (profile.endpoint(), profile.credentials()?);
        let (style, watch) = (profile.addressing_style(), OnceLock::new());
        let located = Mutex::new(locate(name, (endpoint.as_deref(), style), &profile.region())?);
        let instance = if keys.is_none() { Instance::if_allowed()? } else { None };
        let (name, http) = (name.to_owned(), Http::new(patience(None))?);
        Ok((Arc::new(Self { name, http, endpoint, style, located, keys, instance, watch }), key))
    }

    /// Lets `watch` end the pauses between tries.
    pub(crate) fn stop_on(&self, watch: Watch) {
        let _ = self.watch.set(watch);
    }

    pub(crate) fn address(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.name)
    }

    pub(crate) fn object(self: &Arc<Self>, key: &str) -> impl Origin {
        Object(self.clone(), key.to_owned())
    }

    /// Lists the keys that start with `folder` and then `start`, page after page.
    pub(crate) fn list(&self, folder: &str, start: &str) -> Result<Contents> {
        let (mut contents, mut token, mut seen) = (Contents::default(), None, HashSet::new());
        loop {
            let sign: Sign = &|bucket, keys| {
                let mut action = bucket.list_objects_v2(keys);
                action.with_prefix(format!("{folder}{start}"));
                action.with_delimiter("/");
                token.iter().for_each(|token: &String| action.with_continuation_token(token));
                signed(&action, &[])
            };
            let text = self.xml(Method::GET, sign)?;
            let page = ListObjectsV2::parse_response(&text);
            let page = page.map_err(|_| unexpected("it is no listing of a bucket"))?;
            let name =
                |key: &str| key.strip_prefix(folder).filter(|n| !n.is_empty()).map(String::from);
            let files = page.contents.into_iter();
            contents.files.extend(files.filter_map(|f| Some((name(&f.key)?, f.size.zip(f.etag)))));
            contents.folders.extend(page.common_prefixes.iter().filter_map(|f| name(&f.prefix)));
            token = match page.next_continuation_token {
                None => return Ok(contents),
                Some(next) if seen.insert(next.clone()) => Some(next),
                Some(_) => return Err(unexpected("its listing repeats a page")),
            };
        }
    }

    /// The ETag of the object at `key`, if there is one.
    pub(crate) fn etag(&self, key: &str) -> Result<Option<String>> {
        Ok(self.head(key)?.map(|reply| header(&reply, "etag").unwrap_or_default().to_owned()))
    }

    fn head(&self, key: &str) -> Result<Option<Reply>> {
        let sign: Sign = &|bucket, keys| signed(&bucket.head_object(keys, key), &[]);
        if_there(self.persistently(|| self.call(Method::HEAD, sign, &[], None)))
    }

    /// The text of a small object, if there is one.
    pub(crate) fn read(&self, key: &str) -> Result<Option<String>> {
        let sign: Sign = &|bucket, keys| signed(&bucket.get_object(keys, key), &[]);
        if_there(self.persistently(|| text_of(self.call(Method::GET, sign, &[], None)?)))
    }

    pub(crate) fn write(&self, key: &str, text: &str) -> Result<()> {
        let sign: Sign = &|bucket, keys| signed(&bucket.put_object(keys, key), &[]);
        self.persistently(|| self.call(Method::PUT, sign, &[], Some(text.as_bytes()))).map(drop)
    }

    pub(crate) fn delete(&self, key: &str) -> Result<()> {
        let sign: Sign = &|bucket, keys| signed(&bucket.delete_object(keys, key), &[]);
        if_there(self.persistently(|| self.call(Method::DELETE, sign, &[], None))).map(drop)
    }

    /// The id of a new upload in parts.
    fn start_upload(&self, key: &str) -> Result<String> {
        let sign: Sign = &|bucket, keys| signed(&bucket.create_multipart_upload(keys, key), &[]);
        let answer = CreateMultipartUpload::parse_response(&self.xml(Method::POST, sign)?);
        Ok(answer.map_err(|_| unexpected("it starts no upload"))?.upload_id().to_owned())
    }

    /// An answer in Amazon's XML namespace, which `rusty-s3` demands. Google's store uses another,
    /// and some use none.
    fn xml(&self, method: Method, sign: Sign) -> Result<String> {
        static ROOT: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"<(\w+)(\s[^>]*)?>").expect("the pattern is valid"));
        let body = (method == Method::POST).then_some(&[][..]);
        let text = self.persistently(|| text_of(self.call(method.clone(), sign, &[], body)?))?;
        Ok(ROOT.replace(&text, r#"<$1 xmlns="http://s3.amazonaws.com/doc/2006-03-01/">"#).into())
    }

    /// The answer to a long request. Its status is sent before the work is done, so a failure comes
    /// as 200 too.
    fn outcome(
        &self,
        method: Method,
        sign: Sign,
        headers: Headers,
        body: &[u8],
    ) -> Attempt<String> {
        let text = text_of(self.call(method, sign, headers, Some(body))?)?;
        match word_in(&text, "Code") {
            None if text.contains("Result>") || text.contains("Result/>") => Ok(text),
            Some("PreconditionFailed") => Err(exists().into()),
            code => Err(Failure::passing(format!(
                "the store did not finish the work: {}",
                code.unwrap_or("it gave no reason")
            ))),
        }
    }

    fn watch(&self) -> Result<()> {
        self.watch.get().map_or(Ok(()), |watch| watch())
    }

    fn persistently<T>(&self, attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        persistently(&|| self.watch(), attempt)
    }

    fn call(
        &self,
        method: Method,
        sign: Sign,
        headers: Headers,
        body: Option<&[u8]>,
    ) -> Attempt<Reply> {
        let lent = self.instance.as_ref().map(Instance::credentials).transpose()?;
        let (bucket, keys) = (locked(&self.located).clone(), self.keys.as_ref().or(lent.as_ref()));
        let uri = sign(&bucket, keys).parse().map_err(|_| Error::invalid("the key is too long"))?;
        let mut reply = self.http.send(&method, &uri, headers, body)?;
        if reply.status().is_success() || reply.status() == 416 {
            return Ok(reply);
        }
        let text =
            reply.body_mut().with_config().limit(64 << 10).read_to_string().unwrap_or_default();
        let region = header(&reply, "x-amz-bucket-region").or(word_in(&text, "Region"));
        if let Some(region) = region.filter(|region| *region != bucket.region())
            && matches!(reply.status().as_u16(), 301 | 307 | 400)
        {
            *locked(&self.located) =
                locate(&self.name, (self.endpoint.as_deref(), self.style), region)?;
            return Err(Failure::passing(format!("the bucket is in the region {region}")));
        }
        // Only the code is told: the rest of the text may quote the key and the signature.
        let code = word_in(&text, "Code");
        let hint = match (reply.status().as_u16(), keys) {
            (412, _) => return Err(exists().into()),
            (401 | 403, Some(_)) => "check the keys, their rights to this bucket, and the clock",
            (401 | 403, None) => {
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; \
                 on a cloud instance, set WEIGHBRIDGE_INSTANCE_CREDENTIALS=1"
            }
            _ => "check the bucket, the key, AWS_REGION and AWS_ENDPOINT_URL",
        };
        Err(match denial(&reply, code) {
            Failure::Lasting(error) if code.is_some_and(|code| PASSING_CODES.contains(&code)) => {
                Failure::Passing(error, None)
            }
            // Some stores say so under the status 400.
            Failure::Lasting(error) if code == Some("NotImplemented") => {
                error.with_rule("remote.unimplemented").into()
            }
            Failure::Lasting(error) => error.with_hint(hint).into(),
            passing => passing,
        })
    }
}

struct Object(Arc<Bucket>, String);

impl Origin for Object {
    fn get(&self, headers: Headers) -> Attempt<Reply> {
        let sign: Sign = &|bucket, keys| signed(&bucket.get_object(keys, &self.1), &[]);
        self.0.call(Method::GET, sign, headers, None)
    }
}

fn locate(
    name: &str,
    (endpoint, style): (Option<&str>, Option<UrlStyle>),
    region: &str,
) -> Result<rusty_s3::Bucket> {
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let amazon = format!("https://s3.{region}.{domain}");
    // Amazon's certificate covers a single label, and a host's name has no capitals.
    let is_label = !name.contains(|c: char| c == '.' || c == '_' || c.is_ascii_uppercase());
    let usual = if endpoint.is_none() && is_label { UrlStyle::VirtualHost } else { UrlStyle::Path };
    let style = style.unwrap_or(usual);
    let address = endpoint.unwrap_or(&amazon).parse().ok().filter(|_| is_word(region));
    let bucket =
        |address| rusty_s3::Bucket::new(address, style, name.to_owned(), region.to_owned());
    address.and_then(|address| bucket(address).ok()).ok_or_else(|| {
        Error::invalid("the endpoint or the region of S3 is not valid")
            .with_rule("s3.address")
            .with_hint(
                "check AWS_REGION, and that AWS_ENDPOINT_URL starts with http:// or https://",
            )
    })
}

/// The address of an action that is sent with `headers`.
fn signed<'a>(action: &(impl S3Action<'a> + Clone), headers: &[(&'a str, &'a str)]) -> String {
    let mut action = action.clone();
    headers.iter().for_each(|&(name, value)| action.headers_mut().insert(name, value));
    action.sign(SIGNED_FOR).into()
}

fn if_there<T>(found: Result<T>) -> Result<Option<T>> {
    match found {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn text_of(reply: Reply) -> Attempt<String> {
    let body = reply.into_body().into_with_config().limit(LARGEST_ANSWER);
    body.read_to_string().map_err(Failure::passing)
}

/// The text of an element of an error, if that is one word.
fn word_in<'a>(xml: &'a str, element: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{element}>"))?.1.split_once('<')?.0).filter(|text| is_word(text))
}

fn is_word(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
}

pub(crate) fn exists() -> Error {
    Error::new(ErrorKind::AlreadyExists, "it exists already")
        .with_rule("output.exists")
        .with_switch("to replace it", "force")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_found_where_amazon_documents_it() {
        let base = |name, endpoint, region| {
            locate(name, (endpoint, None), region).map(|b| b.base_url().to_string())
        };
        assert_eq!(base("b", None, "eu-west-1").unwrap(), "https://b.s3.eu-west-1.amazonaws.com/");
        assert_eq!(
            base("a.b", None, "us-east-1").unwrap(),
            "https://s3.us-east-1.amazonaws.com/a.b/"
        );
        assert_eq!(base("b", Some("http://localhost:9"), "auto").unwrap(), "http://localhost:9/b/");
        assert!(base("b", None, "elsewhere.example/").is_err());
        let hosted = locate("b", (Some("https://s.example"), Some(UrlStyle::VirtualHost)), "auto");
        assert_eq!(hosted.unwrap().base_url().as_str(), "https://b.s.example/");
    }
}
