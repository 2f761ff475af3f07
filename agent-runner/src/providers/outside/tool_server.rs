//! The runner's tools as an MCP server. An agent starts `ncl runner mcp SOCKET`, which is a pipe to it.

use std::{env, path::PathBuf, sync::Arc};

use nacelle_schema::{Code, Result};
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ListToolsResult,
        PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
    },
    service::RequestContext,
};
use tokio::{io, net::UnixStream};

use crate::{
    prompt::media,
    runner::Runner,
    tools::{self, Output},
    turn::Turn,
};

pub const NAME: &str = "nacelle";

/// The program and arguments with which an agent reaches the server.
pub fn bridge(runner: &Arc<Runner>) -> Result<(PathBuf, [String; 3])> {
    let socket = runner.listen_once("tools", |runner, stream| async move {
        // The agent reports a server that fails, and nobody else could act on it.
        if let Ok(service) = Server(runner).serve(stream).await {
            let _ = service.waiting().await;
        }
    })?;
    // ACP wants an absolute path.
    let path = env::var_os("PATH").unwrap_or_default();
    let ncl = env::split_paths(&path).map(|folder| folder.join("ncl")).find(|file| file.is_file());
    let ncl = ncl.ok_or_else(|| Code::NotFound.because("`ncl` is not on the sandbox's PATH."))?;
    Ok((ncl, ["runner".into(), "mcp".into(), socket.to_string_lossy().into_owned()]))
}

/// `ncl runner mcp SOCKET`, until either side ends.
pub async fn run_bridge(socket: &str) -> Result<()> {
    let (mut from_runner, mut to_runner) = UnixStream::connect(socket).await?.into_split();
    let (mut input, mut output) = (io::stdin(), io::stdout());
    tokio::select! {
        copied = io::copy(&mut input, &mut to_runner) => copied?,
        copied = io::copy(&mut from_runner, &mut output) => copied?,
    };
    Ok(())
}

struct Server(Arc<Runner>);

impl Server {
    fn turn(&self) -> Result<Arc<Turn>, ErrorData> {
        self.0.turn().map_err(|error| ErrorData::internal_error(error.message, None))
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let specs = tools::catalogue(&*self.turn()?).await.specs;
        let tools = specs
            .iter()
            .map(|spec| Tool::new(spec.name.clone(), spec.description.clone(), spec.schema.clone()));
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let turn = self.turn()?;
        let call = tools::call_from_outside(&turn, &request.name, request.arguments.unwrap_or_default());
        let output = match context.ct.run_until_cancelled(call).await {
            Some(called) => called.unwrap_or_else(|error| Output::error(error.message)),
            None => Output::error("Cancelled."),
        };
        let images = output.images.iter().filter_map(|path| media::load_image(path));
        let images = images.map(|image| ContentBlock::image(image.base64, image.media_type));
        let content = [ContentBlock::text(output.for_model())].into_iter().chain(images).collect();
        Ok(if output.is_error { CallToolResult::error(content) } else { CallToolResult::success(content) }
            .into())
    }
}
