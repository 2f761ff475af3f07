//! A sandbox's specification, in Docker's words.

use std::{collections::HashMap, path::Path};

use bollard::models::{ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType};
use nacelle_actors::runtime::SandboxSpec;
use nacelle_schema::link::WORKSPACE;

use crate::runtimes::{HOSTNAME, host::Root, kit, ownership::User, tmp_bytes};

pub struct Setting<'a> {
    pub image: String,
    /// The image's own `PATH`, which knows where its tools are.
    pub image_path: Option<String>,
    pub user: User,
    pub home_id: &'a str,
}

pub fn describe(spec: &SandboxSpec, root: &Root, setting: Setting<'_>) -> ContainerCreateBody {
    let Setting { image, image_path, user, home_id } = setting;
    let env = spec.env.iter().map(|(name, value)| match &image_path {
        Some(path) if name == "PATH" => format!("PATH={}:{path}:{value}", kit::BIN),
        _ => format!("{name}={value}"),
    });
    ContainerCreateBody {
        image: Some(image),
        entrypoint: Some([&root.ncl[..], &["sandbox".into(), "init".into()]].concat()),
        cmd: Some(root.ncl.clone()),
        env: Some(env.collect()),
        user: Some(format!("{}:{}", user.uid, user.gid)),
        working_dir: Some(WORKSPACE.into()),
        hostname: Some(HOSTNAME.into()),
        labels: Some(HashMap::from([
            ("nacelle.home".into(), home_id.into()),
            ("nacelle.session".into(), spec.session.to_string()),
        ])),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        // Loopback is still up, and Docker skips the slow set-up that even mode `none` has.
        network_disabled: Some(true),
        open_stdin: Some(true),
        // The input closes when the broker goes, however it goes.
        stdin_once: Some(true),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        host_config: Some(confinement(spec, root)),
        ..Default::default()
    }
}

fn confinement(spec: &SandboxSpec, root: &Root) -> HostConfig {
    let text = |path: &Path| path.display().to_string();
    let signed = |limit: u64| Some(i64::try_from(limit).unwrap_or(i64::MAX));
    let mounts = root.mounts.iter().map(|mount| Mount {
        typ: Some(MountType::BIND),
        source: Some(text(&mount.source)),
        target: Some(text(&mount.target)),
        read_only: Some(!mount.writable),
        ..Default::default()
    });
    let tmp = ("/tmp".into(), format!("exec,mode=1777,size={}", tmp_bytes(spec.memory_bytes)));
    HostConfig {
        mounts: Some(mounts.collect()),
        tmpfs: Some(root.hidden.iter().map(|path| (text(path), "ro".into())).chain([tmp]).collect()),
        readonly_rootfs: Some(true),
        network_mode: Some("none".into()),
        cap_drop: Some(vec!["ALL".into()]),
        // SELinux would need the host's /usr relabelled.
        security_opt: Some(vec!["no-new-privileges".into(), "label=disable".into()]),
        // The files of the home belong to the host's users, also where the daemon remaps them.
        userns_mode: Some("host".into()),
        memory: signed(spec.memory_bytes),
        memory_swap: signed(spec.memory_bytes),
        pids_limit: signed(spec.max_processes),
        oom_score_adj: Some(1000),
        init: Some(false),
        auto_remove: Some(true),
        // The link carries conversations, which do not belong in the daemon's logs.
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        ..Default::default()
    }
}
