//! Agents, chats, people and sessions: the core records of `central.db`.

use std::collections::BTreeMap;

use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use crate::{AgentId, ChatId, Folder, SessionId, Timestamp, UserId, WiringId, json_column, keyword, record};

record! {
    /// An agent, which commands call a group.
    pub struct Agent in "agents" {
        pub id: AgentId,
        pub name: String,
        pub folder: Folder,
        /// The operator's words. They are kept here so that the agent cannot rewrite them.
        pub instructions: String,
        pub config: AgentConfig,
        pub created_at: Timestamp,
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentConfig {
    /// Unset: `native` if the settings have the agent's model, else `basic`.
    pub provider: Option<Provider>,
    /// The name of a `[models.*]` table. Unset: `default`.
    pub model: Option<String>,
    pub fallback_model: Option<String>,
    /// Unset: the installation's.
    pub timezone: Option<Tz>,
    pub egress: Egress,
    /// Cache reads do not count.
    pub daily_tokens: u64,
    /// The most model calls in one turn.
    pub max_steps: u32,
    pub cli_scope: CliScope,
    pub image: Option<String>,
    /// The program and arguments that provider `claude` or `acp` runs in the sandbox.
    pub command: Vec<String>,
    pub mcp_servers: BTreeMap<String, McpServer>,
}

impl Default for AgentConfig {
    fn default() -> Self {
        Self {
            provider: None,
            model: None,
            fallback_model: None,
            timezone: None,
            egress: Egress::Public,
            daily_tokens: 5_000_000,
            max_steps: 100,
            cli_scope: CliScope::Group,
            image: None,
            command: Vec::new(),
            mcp_servers: BTreeMap::new(),
        }
    }
}

json_column!(AgentConfig);

keyword! {
    pub enum Provider {
        /// The runner's own loop, on a model from the settings
        Native = "native",
        /// The Claude Code CLI
        Claude = "claude",
        /// An Agent Client Protocol agent
        Acp = "acp",
        /// No model: runs an admin's !command and echoes anything else
        Basic = "basic",
    }
}

/// Where an agent's web traffic may go.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Egress {
    None,
    Public,
    #[serde(untagged)]
    Hosts(Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum McpServer {
    Stdio {
        command: String,
        #[serde(default)]
        args: Vec<String>,
        #[serde(default)]
        env: BTreeMap<String, String>,
    },
    Http {
        url: String,
    },
}

keyword! {
    pub enum CliScope {
        /// No commands
        Disabled = "disabled",
        /// Its own config, sessions, tasks, destinations and members
        Group = "group",
        /// Every resource that is not the operator's alone
        Global = "global",
    }
}

record! {
    /// A chat, which commands call a messaging group.
    pub struct Chat in "chats" {
        pub id: ChatId,
        pub channel_type: String,
        pub instance: String,
        pub platform_id: String,
        pub name: Option<String>,
        pub is_group: bool,
        /// The one person in a direct chat, once they have written.
        pub peer: Option<UserId>,
        pub unknown_sender_policy: UnknownSenderPolicy,
        /// An approver refused to connect it, so it asks no more.
        pub rejected: bool,
        pub created_at: Timestamp,
    }
}

impl Chat {
    /// How people and agents see it named.
    pub fn title(&self) -> String {
        format!("{}:{}", self.instance, self.name.as_ref().unwrap_or(&self.platform_id))
    }
}

keyword! {
    pub enum UnknownSenderPolicy {
        /// Anyone is admitted
        Public = "public",
        /// A stranger's message is dropped and recorded
        Strict = "strict",
        /// An approver is asked to allow or deny the stranger
        RequestApproval = "request_approval",
    }
}

record! {
    pub struct Wiring in "wirings" {
        pub id: WiringId,
        #[serde(rename = "messaging_group_id")]
        pub chat_id: ChatId,
        #[serde(rename = "agent_group_id")]
        pub agent_id: AgentId,
        pub engage_mode: EngageMode,
        pub engage_pattern: Option<String>,
        pub sender_scope: SenderScope,
        pub ignored_message_policy: IgnoredMessagePolicy,
        pub session_mode: SessionMode,
        /// Unset: the channel's default.
        pub threads: Option<bool>,
        /// Higher goes first.
        pub priority: i64,
        pub created_at: Timestamp,
    }
}

impl Wiring {
    /// The pattern that engages on every message, even one without text.
    pub const ALWAYS: &str = ".";

    /// Engages on a mention, for any admitted sender, in one session.
    pub fn new(chat_id: ChatId, agent_id: AgentId, created_at: Timestamp) -> Self {
        Self {
            id: WiringId::random(),
            chat_id,
            agent_id,
            engage_mode: EngageMode::Mention,
            engage_pattern: None,
            sender_scope: SenderScope::All,
            ignored_message_policy: IgnoredMessagePolicy::Drop,
            session_mode: SessionMode::Shared,
            threads: None,
            priority: 0,
            created_at,
        }
    }

    pub fn always(self) -> Self {
        Self { engage_mode: EngageMode::Pattern, engage_pattern: Some(Self::ALWAYS.into()), ..self }
    }
}

keyword! {
    pub enum EngageMode {
        /// The text matches the engage pattern
        Pattern = "pattern",
        /// The platform says that the bot was mentioned, or the chat is direct
        Mention = "mention",
        /// A mention, and then all that follows in that thread
        MentionSticky = "mention-sticky",
    }
}

keyword! {
    pub enum SenderScope {
        /// Whoever the chat admits
        All = "all",
        /// Only people with a role or membership, even in a public chat
        Known = "known",
    }
}

keyword! {
    pub enum IgnoredMessagePolicy {
        /// Forget it
        Drop = "drop",
        /// Keep it as context for the next turn
        Accumulate = "accumulate",
    }
}

keyword! {
    pub enum SessionMode {
        /// One session per chat and agent
        Shared = "shared",
        /// One per chat, thread and agent
        PerThread = "per-thread",
        /// One per agent, across chats
        AgentShared = "agent-shared",
    }
}

record! {
    pub struct User in "users" {
        pub id: UserId,
        pub name: Option<String>,
        pub created_at: Timestamp,
    }
}

record! {
    pub struct Grant in "roles" {
        pub user_id: UserId,
        pub role: Role,
        /// Unset: every agent.
        #[serde(rename = "agent_group_id")]
        pub agent_id: Option<AgentId>,
        pub created_at: Timestamp,
    }
}

keyword! {
    pub enum Role {
        /// Administers every agent, and hears of failures
        Owner = "owner",
        /// Administers one agent, or all
        Admin = "admin",
    }
}

record! {
    pub struct Member in "members" {
        pub user_id: UserId,
        #[serde(rename = "agent_group_id")]
        pub agent_id: AgentId,
        pub created_at: Timestamp,
    }
}

record! {
    /// An agent's name for a chat or another agent, and its permission to send there.
    pub struct Destination in "destinations" {
        #[serde(rename = "agent_group_id")]
        pub agent_id: AgentId,
        pub local_name: String,
        pub target_type: TargetType,
        pub target_id: String,
        pub created_at: Timestamp,
    }
}

keyword! {
    pub enum TargetType {
        /// A chat
        Channel = "channel",
        /// Another agent
        Agent = "agent",
    }
}

record! {
    pub struct Session in "sessions" {
        pub id: SessionId,
        /// Unset only for the broker's own outbox, which has no sandbox.
        #[serde(rename = "agent_group_id")]
        pub agent_id: Option<AgentId>,
        #[serde(rename = "messaging_group_id")]
        pub chat_id: Option<ChatId>,
        #[serde(rename = "thread_id")]
        pub thread: Option<String>,
        pub status: SessionStatus,
        /// It may hold unfinished work, so start-up opens it.
        pub live: bool,
        pub created_at: Timestamp,
    }
}

keyword! {
    pub enum SessionStatus {
        /// New messages go to it
        Active = "active",
        /// It finishes what it has, and new messages start afresh
        Closed = "closed",
    }
}

/// What at most one active session has.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SessionKey {
    pub agent: Option<AgentId>,
    pub chat: Option<ChatId>,
    pub thread: Option<String>,
}

impl SessionKey {
    /// The session that carries the broker's own cards and notices.
    pub const OUTBOX: Self = Self { agent: None, chat: None, thread: None };

    /// A session outside any chat, such as `system:tasks:<series>`.
    pub fn system(agent: AgentId, kind: &str, name: &str) -> Self {
        Self { agent: Some(agent), chat: None, thread: Some(format!("system:{kind}:{name}")) }
    }
}

impl Session {
    pub fn key(&self) -> SessionKey {
        SessionKey { agent: self.agent_id.clone(), chat: self.chat_id.clone(), thread: self.thread.clone() }
    }
}
