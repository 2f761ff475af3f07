//! `ncl tasks`.

mod access;
mod define;
mod preview;
mod show;
mod steer;

use crate::{
    arguments,
    command::{Commands, Consent, Reach, Verb},
};

const ID: &str = "briefing-3f9a";
const OFFLINE: &str = "No task will fire until `ncl serve` runs.";

arguments! {
    struct Which {
        /// The task's id or name. Inside a run, its own by default
        id: Option<String>,
    }
}

pub fn declare(commands: &mut Commands) {
    commands.resource("tasks", "Scheduled tasks: prompts that run later, once or regularly");
    own(commands.verb("tasks list", "List the tasks that are active or paused", show::list)).columns(&[
        "id",
        "agent",
        "chat",
        "status",
        "recurrence",
        "next_run",
        "last_run",
        "prompt",
    ]);
    own(commands.verb("tasks get", "Show a task with its next runs, its last runs and its log", show::get))
        .example(ID);
    own(commands.verb("tasks create", "Schedule a prompt, and show its next three runs", define::create))
        .example("--group main --name briefing --recurrence '0 9 * * 1-5' --prompt 'Send me the news'")
        .offline_note(OFFLINE);
    own(commands.verb("tasks update", "Change a task; an empty value removes a setting", define::update))
        .example("briefing-3f9a --recurrence '30 8 * * *'")
        .offline_note(OFFLINE);
    own(commands.verb("tasks pause", "Start no more runs until it is resumed", steer::pause)).example(ID);
    own(commands.verb("tasks resume", "Let a paused task run again, from its next time", steer::resume))
        .example(ID)
        .offline_note(OFFLINE);
    own(commands.verb("tasks run", "Start one extra run now, and leave the schedule as it is", steer::run))
        .example(ID)
        .offline_note(OFFLINE);
    own(commands.verb(
        "tasks cancel",
        "End a task and stop its run; its log stays for 30 days",
        steer::cancel,
    ))
    .example(ID);
    own(commands.verb("tasks delete", "Erase a task with its log and its session", steer::delete))
        .example(ID);
    own(commands.verb("tasks append-log", "Add a line to a task's log", steer::append_log))
        .example("briefing-3f9a --text 'The feed has moved'");
    own(commands.verb("tasks preview", "Show when a recurrence would run", preview::through_broker))
        .example("--recurrence '0 9 * * 1-5' --timezone Europe/Berlin --count 3")
        .standalone(preview::standalone);
}

fn own(verb: &mut Verb) -> &mut Verb {
    verb.reach(Reach::Own).consent(Consent::Nobody)
}
