//! Every integration test, in one binary, since linking is what is slow.

mod harness;
mod model;

mod agent;
mod agent_to_agent;
mod approvals;
mod channels;
mod commands;
mod delivery;
mod echoes;
mod first_run;
mod http_channel;
mod link;
mod llama;
mod model_calls;
mod recovery;
mod reference;
mod routing;
mod sandboxes;
mod scope;
mod seats;
mod site;
mod tasks;
mod terminal;
mod web_access;
