//! Brokers that run as different users.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use tokio::process::Command;

use super::{docker::SOCKET, killed_for_memory};
use crate::harness::{Broker, NCL};

pub fn owner(path: &Path) -> u32 {
    fs::metadata(path).unwrap().uid()
}

pub fn serve_from(broker: &Broker, ncl: &Path) -> Command {
    let mut command = Command::new(ncl);
    command.args(["serve", "--no-backoff"]).env_clear().env("NCL_HOME", &broker.home).kill_on_drop(true);
    command
}

pub async fn run(program: &str, arguments: &[&str], path: &Path) {
    assert!(Command::new(program).args(arguments).arg(path).status().await.unwrap().success());
}

/// Gives the home to `uid`, and serves it as that user, in the group that may use Docker.
async fn serve_as(broker: &mut Broker, uid: u32) {
    // The build folder may be closed to other users.
    let ncl = broker.dir.path().join("ncl");
    if !ncl.exists() {
        run("cp", &[NCL], &ncl).await;
        fs::set_permissions(broker.dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        run("chown", &["-R", &uid.to_string()], &broker.home).await;
    }
    let mut command = serve_from(broker, &ncl);
    command.uid(uid).gid(fs::metadata(SOCKET).unwrap().gid());
    broker.serve_with(command).await;
}

#[tokio::test]
#[ignore = "needs root and Docker"]
async fn the_agent_writes_its_workspace_whoever_runs_the_broker_in_either_runtime() {
    for (uid, sandbox_uid) in [(0, 65529), (1000, 1000), (1234, 1234)] {
        let mut broker = Broker::new("").await;
        fs::create_dir_all(broker.workspace("main")).unwrap();
        fs::write(broker.workspace("main").join("notes"), "operator\n").unwrap();
        let mut expected = "operator".to_owned();
        for runtime in ["builtin", "docker", "builtin"] {
            broker.configure(&format!("runtime.kind = '{runtime}'"));
            serve_as(&mut broker, uid).await;
            expected += &format!("\n{runtime}");
            assert_eq!(
                broker.ask(&format!("!echo {runtime} >>notes; touch {runtime}; cat notes")).await.trim(),
                expected
            );
            assert_eq!(owner(&broker.workspace("main").join(runtime)), sandbox_uid);
            broker.stop().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs root and Docker"]
async fn the_memory_limit_holds_for_a_broker_that_has_no_control_group() {
    let mut broker = Broker::new("runtime.memory_mb = 100").await;
    serve_as(&mut broker, 1234).await;
    assert!(killed_for_memory(&broker).await >= 1);
    assert_eq!(super::own_cgroup(broker.runners()[0]), None);
}

#[tokio::test]
#[ignore = "needs root and Docker"]
async fn a_home_under_usr_is_hidden() {
    for runtime in ["builtin", "docker"] {
        let mut broker = Broker::new(&format!("runtime.kind = '{runtime}'")).await;
        let shelf = tempfile::tempdir_in("/usr/local").unwrap();
        fs::set_permissions(shelf.path(), fs::Permissions::from_mode(0o755)).unwrap();
        run("mv", &[broker.home.to_str().unwrap()], shelf.path()).await;
        std::os::unix::fs::symlink(shelf.path().join("home"), &broker.home).unwrap();
        run("chown", &["-R", "1234"], &shelf.path().join("home")).await;
        serve_as(&mut broker, 1234).await;
        fs::write(shelf.path().join("beside"), "").unwrap();
        let found =
            broker.ask(&format!("!cd {} && find . -type f 2>/dev/null; true", shelf.path().display())).await;
        assert_eq!(found.trim(), "./beside");
        broker.stop().await;
    }
}
