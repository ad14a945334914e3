//! Runs part of a test in a fresh process, by running the test binary again.

use std::process::{Command, Stdio};

const TASK: &str = "OPFORGE_TEST_TASK";
const ANSWER: &str = "the child's answer: ";

pub struct Child {
    test: String,
}

impl Child {
    /// Call this first in a test. In a child it runs `work` on the task, and never returns.
    pub fn doing(work: impl FnOnce(&str) -> opforge::Result<String>) -> Self {
        if let Ok(task) = std::env::var(TASK) {
            println!("{ANSWER}{}", work(&task).unwrap());
            std::process::exit(0);
        }
        Self {
            test: std::thread::current().name().unwrap().to_owned(),
        }
    }

    pub fn command(&self, task: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&self.test, "--exact", "--include-ignored", "--nocapture"]);
        command.env(TASK, task).env_remove("OPFORGE_CACHE_MB");
        command
    }

    /// As [`command`](Self::command), with no other variable set.
    pub fn bare_command(&self, task: &str) -> Command {
        let mut command = self.command(task);
        command
            .env_clear()
            .env(TASK, task)
            .env("OPFORGE_CACHE_MB", "0");
        command
    }
}

/// Runs the commands at once, and gives what each child's `work` returned.
pub fn answers(commands: impl IntoIterator<Item = Command>) -> Vec<String> {
    let start = |mut command: Command| {
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = commands.into_iter().map(start).collect();
    let outputs: Vec<_> = children
        .into_iter()
        .map(|child| child.wait_with_output().unwrap())
        .collect();
    let answer = |output: &std::process::Output| {
        let printed = String::from_utf8_lossy(&output.stdout);
        let errors = String::from_utf8_lossy(&output.stderr);
        let (_, answer) = printed
            .split_once(ANSWER)
            .unwrap_or_else(|| panic!("the child failed:\n{printed}{errors}"));
        answer.trim_end().to_owned()
    };
    outputs.iter().map(answer).collect()
}

pub fn answer(command: Command) -> String {
    answers([command]).remove(0)
}

/// Runs a test's body in a process of its own, where no other test calls or captures.
pub fn alone(body: impl FnOnce() -> opforge::Result<()>) {
    let child = Child::doing(|_| body().map(|()| "passed".into()));
    assert_eq!(answer(child.command("")), "passed");
}
