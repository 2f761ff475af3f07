//! The default image. The host's tools are mounted into it, so it holds only the links to them and
//! needs no registry.

use bollard::{
    body_full,
    errors::Error as DockerError,
    query_parameters::{CreateImageOptions, InspectImageOptions},
};
use futures_util::TryStreamExt;

use crate::runtimes::host::Root;

pub fn default_name(root: &Root) -> String {
    format!("localhost/nacelle-host:{}", super::fingerprint(format!("{:?}", root.links).as_bytes()))
}

pub async fn import_default(client: &bollard::Docker, root: &Root) -> Result<(), DockerError> {
    let name = default_name(root);
    if client.inspect_image(&name, None::<InspectImageOptions>).await.is_ok() {
        return Ok(());
    }
    let mut archive = tar::Builder::new(Vec::new());
    for (link, original) in &root.links {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Symlink);
        header.set_mode(0o777);
        header.set_size(0);
        archive.append_link(&mut header, link.strip_prefix("/").unwrap_or(link), original)?;
    }
    let options = CreateImageOptions { from_src: Some("-".into()), repo: Some(name), ..Default::default() };
    let progress = client.create_image(Some(options), Some(body_full(archive.into_inner()?.into())), None);
    progress.try_collect::<Vec<_>>().await.map(drop)
}
