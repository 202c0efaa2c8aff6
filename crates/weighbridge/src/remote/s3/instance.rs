//! The credentials that a cloud lends to an instance or a container.
//!
//! They are asked for only if the user has opted in, and never through a proxy.

use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use rusty_s3::Credentials;
use serde::Deserialize;
use ureq::http::{Method, Uri};

use crate::error::{Error, ErrorKind, Result};
use crate::io::locked;
use crate::remote::http::{Headers, is_private};
use crate::remote::{Attempt, Failure, Http, denial, is_on, variable};

const INSTANCE_SERVICE: &str = "http://169.254.169.254";
const CONTAINER_SERVICE: &str = "http://169.254.170.2";
/// Besides loopback, the hosts that AWS lets give a container's credentials without TLS.
const CONTAINER_HOSTS: [&str; 3] = ["169.254.170.2", "169.254.170.23", "fd00:ec2::23"];
const PATIENCE: Duration = Duration::from_secs(2);
/// New ones are there at least five minutes before the old expire.
const RENEWAL_SECONDS: i64 = 240;

pub(super) struct Instance {
    http: Http,
    /// With the second at which they expire.
    lent: Mutex<Option<(Credentials, i64)>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Loan {
    access_key_id: String,
    secret_access_key: String,
    token: String,
    expiration: String,
}

impl Instance {
    pub(super) fn if_allowed() -> Result<Option<Self>> {
        if !is_on(&["WEIGHBRIDGE_INSTANCE_CREDENTIALS"]) {
            return Ok(None);
        }
        Ok(Some(Self { http: Http::with_proxy(PATIENCE, None)?, lent: Mutex::default() }))
    }

    pub(super) fn credentials(&self) -> Attempt<Credentials> {
        let (mut lent, now) = (locked(&self.lent), Timestamp::now().as_second());
        let valid_for = |seconds| lent.clone().filter(|(_, end)| now + seconds < *end);
        let loan = match valid_for(RENEWAL_SECONDS) {
            Some(loan) => loan,
            None => self.borrow().or_else(|failure| valid_for(0).ok_or(failure))?,
        };
        Ok(lent.insert(loan).0.clone())
    }

    fn borrow(&self) -> Attempt<(Credentials, i64)> {
        let relative = variable(&["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"]);
        let container = relative.map(|path| format!("{CONTAINER_SERVICE}{path}"));
        let text = match container.or_else(|| variable(&["AWS_CONTAINER_CREDENTIALS_FULL_URI"])) {
            Some(address) => self.of_container(&address)?,
            None => self.of_instance()?,
        };
        let loan = serde_json::from_str(&text).ok().and_then(|loan: Loan| {
            let end = loan.expiration.parse::<Timestamp>().ok()?.as_second();
            let Loan { access_key_id, secret_access_key, token, .. } = loan;
            Some((Credentials::new_with_token(access_key_id, secret_access_key, token), end))
        });
        Ok(loan.ok_or_else(|| fault("the answer holds none"))?)
    }

    fn of_container(&self, address: &str) -> Attempt<String> {
        let is_allowed = address.parse::<Uri>().is_ok_and(|uri| {
            let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
            is_private(&uri) || CONTAINER_HOSTS.contains(&host)
        });
        if !is_allowed {
            return Err(fault("their address is neither local nor secure").into());
        }
        let token = match variable(&["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"]) {
            Some(path) => {
                Some(std::fs::read_to_string(&path).map_err(|e| Error::from(e).in_file(path))?)
            }
            None => variable(&["AWS_CONTAINER_AUTHORIZATION_TOKEN"]),
        };
        let header = token.as_deref().map(|token| ("authorization", token.trim()));
        self.ask(Method::GET, address, header.as_slice())
    }

    /// By version 2 of the instance metadata service.
    fn of_instance(&self) -> Attempt<String> {
        if is_on(&["AWS_EC2_METADATA_DISABLED"]) {
            return Err(fault("AWS_EC2_METADATA_DISABLED is set").into());
        }
        let service = variable(&["AWS_EC2_METADATA_SERVICE_ENDPOINT"]);
        let service = service.as_deref().unwrap_or(INSTANCE_SERVICE).trim_end_matches('/');
        let lifetime = [("x-aws-ec2-metadata-token-ttl-seconds", "60")];
        let token = self.ask(Method::PUT, &format!("{service}/latest/api/token"), &lifetime)?;
        let token = [("x-aws-ec2-metadata-token", token.trim())];
        let roles = format!("{service}/latest/meta-data/iam/security-credentials/");
        let role = self.ask(Method::GET, &roles, &token)?;
        self.ask(Method::GET, &format!("{roles}{}", role.trim()), &token)
    }

    fn ask(&self, method: Method, address: &str, headers: Headers) -> Attempt<String> {
        let uri = address.parse().map_err(|_| fault("their address is broken"))?;
        let body = (method == Method::PUT).then_some(&[][..]);
        let reply = self.http.send(&method, &uri, headers, body)?;
        if reply.status().is_success() {
            return reply.into_body().read_to_string().map_err(Failure::passing);
        }
        let error = fault(&format!("the service answered {}", reply.status()));
        Err(match denial(&reply, None) {
            Failure::Passing(_, pause) => Failure::Passing(error, pause),
            Failure::Lasting(_) => error.into(),
        })
    }
}

fn fault(cause: &str) -> Error {
    Error::new(ErrorKind::Io, format!("cannot get the instance's credentials: {cause}"))
        .with_rule("s3.credentials")
}
