//! `ncl users`, `roles` and `members`.

use nacelle_actors::store::people;
use nacelle_schema::{
    Result, UserId,
    db::Record,
    entities::{Grant, Member, Role, User},
    refuse,
};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::{WithAgent, set_or_clear};
use crate::{
    arguments,
    command::{ByGroup, Call, Commands, Nothing, Reach, no_such},
};

pub fn declare(commands: &mut Commands) {
    commands.resource("users", "People, named <channel>:<handle>");
    commands
        .verb(
            "users list",
            "List users",
            |call: Call, _: Nothing| async move { call.read(people::users).await },
        )
        .reach(Reach::Global);
    commands.verb("users get", "Show a user", get_user).example("http:ann").reach(Reach::Global);
    commands
        .verb("users create", "Create a user", create_user)
        .example("http:ann --name Ann")
        .reach(Reach::Global);
    commands
        .verb("users update", "Rename a user", update_user)
        .example("http:ann --name Ann")
        .reach(Reach::Global);

    commands.resource("roles", "Owners and admins");
    commands
        .verb("roles list", "List roles. One with no agent holds for all", list_roles)
        .columns(&["user_id", "role", "agent", "created_at"])
        .reach(Reach::Global);
    commands
        .verb("roles grant", "Give a role, creating the user if new", grant)
        .example("--user http:ann --role admin --group main")
        .reach(Reach::Global);
    commands
        .verb("roles revoke", "Take a role away", revoke)
        .example("--user http:ann --role owner")
        .reach(Reach::Global);

    commands.resource("members", "People whom an agent admits in chats that are not public");
    commands
        .verb("members list", "List members", list_members)
        .columns(&["user_id", "agent", "created_at"])
        .reach(Reach::Own);
    commands
        .verb("members add", "Add a member, creating the user if new", add_member)
        .example("--user http:ann --group main")
        .reach(Reach::Own);
    commands
        .verb("members remove", "Remove a member", remove_member)
        .example("--user http:ann --group main")
        .reach(Reach::Own);
}

arguments! {
    struct WhichUser {
        /// <channel>:<handle>
        id: UserId,
    }

    struct NamedUser {
        /// <channel>:<handle>
        id: UserId,
        #[arg(long, alias = "display-name")]
        name: Option<String>,
    }

    struct RoleOf {
        /// <channel>:<handle>
        #[arg(long)]
        user: UserId,
        #[arg(long)]
        role: Role,
        /// The one agent that an admin administers [default: all]
        #[arg(long)]
        group: Option<String>,
    }

    struct MemberOf {
        /// <channel>:<handle>
        #[arg(long)]
        user: UserId,
        /// The agent's id or folder. In a sandbox: that agent by default
        #[arg(long)]
        group: Option<String>,
    }
}

fn find_user(db: &Connection, id: &UserId) -> Result<User> {
    people::user(db, id)?.ok_or_else(|| no_such("user", id.as_str(), "users"))
}

async fn get_user(call: Call, args: WhichUser) -> Result<User> {
    call.read(move |db| find_user(db, &args.id)).await
}

async fn create_user(call: Call, args: NamedUser) -> Result<User> {
    let user = User { id: args.id, name: args.name, created_at: call.now() };
    call.write(move |db| match user.insert(db)? {
        true => Ok(user),
        false => refuse!(
            Conflict,
            "user {0} exists already: rename them with `ncl users update {0} --name`",
            user.id
        ),
    })
    .await
}

async fn update_user(call: Call, args: NamedUser) -> Result<User> {
    call.write(move |db| {
        let mut user = find_user(db, &args.id)?;
        set_or_clear(&mut user.name, args.name);
        user.update(db).map(|()| user)
    })
    .await
}

async fn list_roles(call: Call, args: ByGroup) -> Result<Vec<WithAgent<Grant>>> {
    let agent = call.filter(args.group.as_deref())?;
    let grants = call.hub().directory.grants().into_iter();
    let applies = |grant: &Grant| agent.is_none() || grant.agent_id.is_none() || grant.agent_id == agent;
    Ok(grants.filter(applies).map(|grant| WithAgent::new(&call, grant.agent_id.clone(), grant)).collect())
}

fn grant_of(call: &Call, args: RoleOf) -> Result<Grant> {
    if args.role == Role::Owner && args.group.is_some() {
        refuse!(Invalid, "an owner owns every agent: leave out --group, or use --role admin");
    }
    let agent_id = call.filter(args.group.as_deref())?;
    Ok(Grant { user_id: args.user, role: args.role, agent_id, created_at: call.now() })
}

/// Granting a role again changes nothing, so that scripts can repeat it.
async fn grant(call: Call, args: RoleOf) -> Result<Grant> {
    let grant = grant_of(&call, args)?;
    call.write(move |db| people::grant(db, &grant).map(|_| grant)).await
}

async fn revoke(call: Call, args: RoleOf) -> Result<Value> {
    let Grant { user_id, role, agent_id, .. } = grant_of(&call, args)?;
    call.write(move |db| {
        if !people::revoke(db, &user_id, role, agent_id.as_ref())? {
            refuse!(NotFound, "{user_id} has no such role: `ncl roles list` shows each role with its agent");
        }
        if role == Role::Owner && !people::grants(db)?.iter().any(|grant| grant.role == Role::Owner) {
            refuse!(
                Conflict,
                "{user_id} is the last owner, and someone must hear of failures: grant another first"
            );
        }
        Ok(json!({ "revoked": role, "user_id": user_id }))
    })
    .await
}

async fn list_members(call: Call, args: ByGroup) -> Result<Vec<WithAgent<Member>>> {
    let agent = call.filter(args.group.as_deref())?;
    let members = call.read(move |db| people::members(db, agent.as_ref())).await?;
    Ok(members
        .into_iter()
        .map(|member| WithAgent::new(&call, Some(member.agent_id.clone()), member))
        .collect())
}

async fn add_member(call: Call, args: MemberOf) -> Result<Member> {
    let agent_id = call.agent(args.group.as_deref())?.id.clone();
    let member = Member { user_id: args.user, agent_id, created_at: call.now() };
    call.write(move |db| people::add_member(db, &member).map(|_| member)).await
}

async fn remove_member(call: Call, args: MemberOf) -> Result<Value> {
    let agent = call.agent(args.group.as_deref())?.id.clone();
    call.write(move |db| match people::remove_member(db, &args.user, &agent)? {
        true => Ok(json!({ "removed": args.user })),
        false => Err(no_such("member", args.user.as_str(), "members")),
    })
    .await
}
