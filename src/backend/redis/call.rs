//! One script call, and what is done when the server asks for it to be sent again or elsewhere.

use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, Pipeline, RedisResult};

use super::access::CONNECT_TIMEOUT;
use super::deployment::Deployment;
use super::group::Group;
use super::node::{Node, last_reply};
use super::settings::RedisSettings;
use super::{reply, script, wire};
use crate::backend::remote::parts::{self, Schedule, Sharing};
use crate::backend::remote::{Answers, Failure, Reply};
use crate::clock::Instant;
use crate::clock::Micros;
use crate::counter::Checks;
use crate::error::Error;

/// Two nodes may point at each other for a moment, as a slot changes hands.
const MAX_RESENDS: u32 = 16;
/// This many resends go at once, which covers a `MOVED`, an `ASK` and a `NOSCRIPT`. Later ones first wait
/// for the nodes to agree.
const PROMPT_RESENDS: u32 = 3;
const RESEND_PAUSE: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub(super) enum Script {
    ByHash,
    /// Sending the source both runs the script and loads it, on the one node that lacks it.
    InFull,
}

/// How a call is sent, given what the server has said so far.
#[derive(Clone, Copy)]
struct Manner {
    script: Script,
    is_asking: bool,
    server_time: Option<Micros>,
}

impl Manner {
    fn first(script: Script) -> Self {
        Self { script, is_asking: false, server_time: None }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Invoker<'a> {
    #[cfg_attr(
        not(feature = "redis-cluster"),
        allow(dead_code, reason = "only clusters redirect")
    )]
    pub(super) deployment: &'a Deployment,
    pub(super) settings: &'a RedisSettings,
}

impl Invoker<'_> {
    pub(super) fn command(self, script: Script, groups: &[Group]) -> Cmd {
        self.command_as(Manner::first(script), groups)
    }

    fn command_as(self, Manner { script, server_time, .. }: Manner, groups: &[Group]) -> Cmd {
        let request =
            wire::Arguments::new(groups, self.settings.supplied_clock.as_ref(), server_time);
        let mut command = Cmd::with_capacity(request.keys.len() + 4, request.size() + 64);
        match script {
            Script::ByHash => command.arg("EVALSHA").arg(script::sha1()),
            Script::InFull => command.arg("EVAL").arg(script::SOURCE),
        };
        command.arg(request.keys.len()).arg(&request.keys).arg(request.program.as_slice());
        command
    }

    /// The time allowed for a command that is sent outside the pipeline. The pipeline times its own.
    pub(super) fn time_limit(self) -> Duration {
        CONNECT_TIMEOUT.max(self.settings.deadline)
    }

    /// Sends the groups, on a new connection if need be, and follows redirects.
    pub(super) async fn call(self, node: &Arc<Node>, script: Script, groups: &[Group]) -> Reply {
        let reply = self.send(node, Manner::first(script), groups).await;
        let (node, reply) = self.follow(node.clone(), reply, groups).await;
        read(&node, reply, groups)
    }

    /// Finishes a call that the server has refused.
    pub(super) async fn recover(
        self,
        node: &Arc<Node>,
        refusal: redis::RedisError,
        groups: &[Group],
    ) -> Reply {
        let started = Instant::now();
        let (last_node, reply) = self.follow(node.clone(), Err(refusal), groups).await;
        if reply.as_ref().is_err_and(|error| error.code() == Some("TRYAGAIN")) {
            return self.call_by_counter(node, started.elapsed(), groups).await;
        }
        read(&last_node, reply, groups)
    }

    /// Each of these errors proves that the script changed nothing, so even a refund can be sent again.
    async fn follow(
        self,
        #[allow(unused_mut, reason = "only clusters redirect")] mut node: Arc<Node>,
        mut reply: RedisResult<Vec<u8>>,
        groups: &[Group],
    ) -> (Arc<Node>, RedisResult<Vec<u8>>) {
        let mut manner = Manner::first(Script::ByHash);
        for resends in 0..MAX_RESENDS {
            let Err(error) = &reply else { break };
            manner.script = match error.code() {
                // Normal after a restart or a failover.
                Some("NOSCRIPT") => Script::InFull,
                // The calendars' windows were chosen by a clock that is far from the server's.
                Some("WRONGTIME") => {
                    manner.server_time = error.detail().and_then(|time| time.parse().ok());
                    Script::ByHash
                }
                #[cfg(feature = "redis-cluster")]
                Some(code @ ("MOVED" | "ASK")) => {
                    let cluster = self.deployment.cluster();
                    let Some(named) = cluster.and_then(|it| it.redirected(error, &node)) else {
                        break;
                    };
                    (node, manner.is_asking) = (named, code == "ASK");
                    Script::ByHash
                }
                _ => break,
            };
            if resends >= PROMPT_RESENDS {
                tokio::time::sleep(RESEND_PAUSE).await;
            }
            reply = self.send(&node, manner, groups).await;
        }
        (node, reply)
    }

    async fn send(self, node: &Node, manner: Manner, groups: &[Group]) -> RedisResult<Vec<u8>> {
        let mut commands = Pipeline::new();
        if manner.is_asking {
            commands.cmd("ASKING");
        }
        commands.add_command(self.command_as(manner, groups));
        last_reply(node.ask(&commands, self.time_limit()).await)
    }

    /// While a slot moves, Redis refuses a script whose keys lie on both sides.
    async fn call_by_counter(
        self,
        node: &Arc<Node>,
        round_trip: Duration,
        groups: &[Group],
    ) -> Reply {
        let schedule =
            Schedule { round_trip, finish_by: Instant::now() + self.settings.deadline / 4 };
        let mut requests = Vec::new();
        for group in groups {
            requests.push(async move {
                let checks: Checks<'_> =
                    group.steps.iter().map(|step| step.check.as_check()).collect();
                parts::decide(&checks, Sharing::Counter, schedule, |part| {
                    let group = [Group::new(&self.settings.prefix, part)];
                    async move { self.call(node, Script::ByHash, &group).await.answers.remove(0) }
                })
                .await
            });
        }
        Reply { answers: futures_util::future::join_all(requests).await, has_written: false }
    }
}

/// Whether Redis gives this error only before a script's first write. Its charges can then be kept, and
/// made later.
fn is_refusal(code: &str) -> bool {
    matches!(
        code,
        "OOM" | "READONLY" | "LOADING" | "BUSY" | "MISCONF" | "NOREPLICAS" | "MASTERDOWN"
    )
}

/// The answers that the server's reply holds, or its error for each check.
pub(super) fn read(node: &Node, reply: RedisResult<Vec<u8>>, groups: &[Group]) -> Reply {
    let unreadable = || Error::unavailable(format!("{node} sent an unreadable reply"));
    let parse = |bytes: Vec<u8>| reply::parse(&bytes, groups).ok_or_else(unreadable);
    let was_refused = reply.as_ref().is_err_and(|it| it.code().is_some_and(is_refusal));
    match reply.map_err(|cause| node.failed(cause)).and_then(parse) {
        Ok(reply::Output { has_written, answers }) => {
            let answers =
                answers.into_iter().map(|statuses| statuses.into_iter().map(Ok).collect());
            Reply { answers: answers.collect(), has_written }
        }
        Err(error) => {
            let failure =
                if was_refused { Failure::Unreachable(error) } else { Failure::Down(error) };
            let answers =
                groups.iter().map(|group| -> Answers { failure.for_each_of(group.steps.len()) });
            Reply { answers: answers.collect(), has_written: false }
        }
    }
}
