//! A task's script, which decides whether the agent is woken.

use std::{io, time::Duration};

use nacelle_schema::{
    Result,
    db::Durability,
    message::{Kind, Outcome},
    text::preview,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    journal::Step,
    process::ErrorTail,
    shell::{self, Limits, Run},
    tools,
    turn::{Ending, Turn},
};

const LIMITS: Limits = Limits { time: Duration::from_secs(30), kept: 1_000_000, printed: 1_000_000 };

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Verdict {
    Wake(Value),
    Sleep,
    Failed(String),
}

pub enum Gate {
    /// With the script's `data`, which is null if there is none.
    Open(Value),
    Shut(Ending),
}

/// The verdict is journalled, so that a turn resumed after a crash does not run the script again.
pub async fn pass(turn: &Turn) -> Result<Gate> {
    let Kind::Task { script: Some(script), .. } = &turn.kind else { return Ok(Gate::Open(Value::Null)) };
    let (journal, row) = (&turn.runner.journal, turn.answers());
    let verdict = match journal.read(|store| store.marked(row, &Step::Script))? {
        Some(verdict) => verdict,
        None => {
            let cut_off = Verdict::Failed(shell::OUTCOME_UNKNOWN.into());
            journal.write(Durability::PowerLoss, |store| store.mark(row, &Step::Script, &cut_off))?;
            tools::announce(&turn.runner, "script", script, LIMITS.time);
            let verdict = run(turn, script).await.unwrap_or_else(|error| Verdict::Failed(error.to_string()));
            journal.write(Durability::Crash, |store| store.mark(row, &Step::Script, &verdict))?;
            verdict
        }
    };
    Ok(match verdict {
        Verdict::Wake(data) => Gate::Open(data),
        Verdict::Sleep => Gate::Shut(Ending::quiet(Outcome::Gated)),
        Verdict::Failed(why) => {
            Gate::Shut(Ending { text: format!("The script failed: {why}"), outcome: Outcome::ScriptFailed })
        }
    })
}

/// Standard error is kept apart, so that a late warning is not taken for the last line.
async fn run(turn: &Turn, script: &str) -> io::Result<Verdict> {
    let ((errors, sink), command) = (ErrorTail::capture()?, shell::script(turn, script));
    Ok(match judge(&shell::run_with_errors_to(command, Some(sink), &LIMITS).await?) {
        Verdict::Failed(why) => Verdict::Failed(format!("{why}. {}", errors.text().await).trim().into()),
        verdict => verdict,
    })
}

fn judge(run: &Run) -> Verdict {
    if !run.end.is_success() {
        return Verdict::Failed(run.end.to_string());
    }
    let last = run.output.trim_end().lines().next_back().unwrap_or_default();
    // A line that is not JSON has no `wakeAgent` either.
    let line: Value = serde_json::from_str(last).unwrap_or_default();
    match line["wakeAgent"] {
        Value::Bool(true) => Verdict::Wake(line["data"].clone()),
        Value::Bool(false) => Verdict::Sleep,
        _ => Verdict::Failed(format!(
            "its last line must be JSON such as {{\"wakeAgent\": false}}, but was {:?}",
            preview(last, 200)
        )),
    }
}

#[cfg(test)]
mod tests {
    use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

    use super::*;
    use crate::shell::End;

    fn check(output: &str, code: i32) -> Verdict {
        judge(&Run { output: output.into(), end: End::Exited(ExitStatus::from_raw(code << 8)) })
    }

    #[test]
    fn only_a_boolean_on_the_last_line_of_a_successful_script_decides() {
        assert_eq!(check("noise\r\n{\"wakeAgent\":false}\r\n\r\n", 0), Verdict::Sleep);
        assert_eq!(check(r#"{"wakeAgent":true,"data":7}"#, 0), Verdict::Wake(7.into()));
        for bad in ["", "true", "[true]", r#"{"wakeAgent":"true"}"#, "{\"wakeAgent\":true}\nmore"] {
            assert!(matches!(check(bad, 0), Verdict::Failed(_)), "{bad}");
        }
        assert_eq!(check(r#"{"wakeAgent":true}"#, 2), Verdict::Failed("exit status 2".into()));
    }
}
