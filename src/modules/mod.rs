//! Features that plug into the registry. Adding or removing one is its folder and its lines here.

pub mod agent_to_agent;
pub mod approvals;
pub mod audit;
pub mod echoes;
pub mod permissions;
pub mod questions;
pub mod secrets;
pub mod tasks;
pub mod usage;

use crate::app::Module;

/// Interceptors run in this order.
pub fn all() -> Vec<Module> {
    vec![
        permissions::MODULE,
        approvals::MODULE,
        agent_to_agent::MODULE,
        questions::MODULE,
        secrets::MODULE,
        usage::MODULE,
        audit::MODULE,
        tasks::MODULE,
        echoes::MODULE,
        // <<< modules
    ]
}
