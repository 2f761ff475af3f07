//! The `docker` runtime, for a daemon on this machine.

mod attachment;
mod container;
mod image;

use std::{os::unix::ffi::OsStrExt, time::Duration};

use bollard::{
    errors::Error as DockerError,
    models::ContainerCreateBody,
    query_parameters::{
        AttachContainerOptions, CreateContainerOptions, InspectImageOptions, RemoveContainerOptions,
        WaitContainerOptions,
    },
};
use futures_util::StreamExt;
use nacelle_actors::{
    home::Home,
    runtime::{Sandbox, SandboxSpec},
};
use nacelle_schema::{Code, Error, Result, refuse};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use self::container::Setting;
use super::{host::Root, ownership::User};

const USUAL_HOST: &str = "unix:///var/run/docker.sock";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Docker {
    host: String,
    /// Tells this home's containers from those of others.
    home_id: String,
    /// Set when the daemon first answers. It holds no connection, so it outlasts a restart.
    daemon: OnceCell<Daemon>,
    /// One import of the default image serves all who find it missing.
    importing: tokio::sync::Mutex<()>,
}

struct Daemon {
    client: bollard::Docker,
    user: User,
}

impl Docker {
    pub fn new(host: Option<String>, home: &Home) -> Self {
        let from_env = || std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let path = home.root().canonicalize().unwrap_or_else(|_not_made_yet| home.root().into());
        Self {
            host: host.or_else(from_env).unwrap_or(USUAL_HOST.into()),
            home_id: fingerprint(path.as_os_str().as_bytes()),
            daemon: OnceCell::new(),
            importing: tokio::sync::Mutex::new(()),
        }
    }

    pub async fn start(&self, spec: &SandboxSpec, root: &Root, kill: CancellationToken) -> Result<Sandbox> {
        let connecting = self.daemon.get_or_try_init(|| self.connect());
        let Some(daemon) = kill.run_until_cancelled(connecting).await else {
            refuse!(Unavailable, "stopped while waiting for Docker");
        };
        let Daemon { client, user } = daemon.map_err(|error| self.explain(error))?;
        let (image, image_path) = match &spec.image {
            Some(image) => (image.clone(), self.path_of(client, image).await?),
            None => (image::default_name(root), None),
        };
        let body = container::describe(
            spec,
            root,
            Setting { image, image_path, user: *user, home_id: &self.home_id },
        );
        let name = format!("ncl-{}-{}", self.home_id, spec.session);
        let id = self.create(client, &name, body, root).await.map_err(|error| self.explain(error))?;
        let started = async {
            let options = AttachContainerOptions {
                stream: true,
                stdin: true,
                stdout: true,
                stderr: true,
                ..Default::default()
            };
            let streams = client.attach_container(&id, Some(options)).await?;
            client.start_container(&id, None).await.map(|_| streams)
        };
        match started.await {
            Ok(streams) => Ok(attachment::sandbox(client.clone(), id, streams, kill)),
            Err(error) => {
                // The first error is the cause. What is left here, the session's next start removes.
                let _ = remove(client, &id).await;
                Err(self.explain(error))
            }
        }
    }

    async fn connect(&self) -> Result<Daemon, DockerError> {
        let client = bollard::Docker::connect_with_host(&self.host)?.with_timeout(REQUEST_TIMEOUT);
        let client = client.negotiate_version().await?;
        let options = client.info().await?.security_options.unwrap_or_default();
        // Under a rootless daemon, a container's root is the daemon's own unprivileged user.
        let rootless = options.iter().any(|option| option == "name=rootless");
        Ok(Daemon { client, user: if rootless { User { uid: 0, gid: 0 } } else { User::of_sandboxes() } })
    }

    /// The `PATH` that an agent's own image sets.
    async fn path_of(&self, client: &bollard::Docker, image: &str) -> Result<Option<String>> {
        match client.inspect_image(image, None::<InspectImageOptions>).await {
            Ok(found) => {
                let env = found.config.and_then(|config| config.env).unwrap_or_default();
                Ok(env.iter().find_map(|pair| pair.strip_prefix("PATH=")).map(Into::into))
            }
            Err(error) if status(&error) == Some(404) => {
                refuse!(NotFound, "Docker has no image {image}: build it, or run `docker pull {image}`")
            }
            Err(error) => Err(self.explain(error)),
        }
    }

    /// A session's container always has the same name, so Docker itself never lets two exist.
    async fn create(
        &self,
        client: &bollard::Docker,
        name: &str,
        body: ContainerCreateBody,
        root: &Root,
    ) -> Result<String, DockerError> {
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        let mut repairs = 0..3;
        loop {
            match client.create_container(Some(options.clone()), body.clone()).await {
                Ok(created) => {
                    created.warnings.iter().for_each(|warning| tracing::warn!("Docker: {warning}"));
                    return Ok(created.id);
                }
                Err(error) => match repairs.next().and(status(&error)) {
                    Some(404) => {
                        let _importing = self.importing.lock().await;
                        image::import_default(client, root).await?;
                    }
                    Some(409) => remove(client, name).await?,
                    _ => return Err(error),
                },
            }
        }
    }

    fn explain(&self, error: DockerError) -> Error {
        let host = &self.host;
        Code::Unavailable.because(match error {
            DockerError::DockerResponseServerError { message, .. } => format!("Docker refused: {message}"),
            error => format!(
                "cannot reach Docker at {host} ({}): start it and let this user use it (the `docker` group), \
                 or set kind = \"builtin\" under [runtime] in nacelle.toml",
                anyhow::Error::from(error).root_cause()
            ),
        })
    }
}

/// Returns once the container is gone.
async fn remove(client: &bollard::Docker, container: &str) -> Result<(), DockerError> {
    let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
    match client.remove_container(container, Some(options)).await {
        // It is already removing itself.
        Err(error) if status(&error) == Some(409) => {
            let removed = tokio::time::timeout(REQUEST_TIMEOUT, removed(client, container)).await;
            removed.map_err(|_| error)?.map(drop)
        }
        Err(error) if status(&error) != Some(404) => Err(error),
        _ => Ok(()),
    }
}

/// The exit status, unless the container was gone before the question arrived.
async fn removed(client: &bollard::Docker, container: &str) -> Result<Option<i64>, DockerError> {
    let options = WaitContainerOptions { condition: "removed".into() };
    match client.wait_container(container, Some(options)).next().await.transpose() {
        Ok(answer) => Ok(answer.map(|answer| answer.status_code)),
        Err(DockerError::DockerContainerWaitError { code, .. }) => Ok(Some(code)),
        Err(error) if status(&error) == Some(404) => Ok(None),
        Err(error) => Err(error),
    }
}

fn status(error: &DockerError) -> Option<u16> {
    match error {
        DockerError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

fn fingerprint(bytes: &[u8]) -> String {
    format!("{:.12}", Uuid::new_v5(&Uuid::NAMESPACE_URL, bytes).simple().to_string())
}
