//! Extends the send tools with a time to deliver at.

use nacelle_schema::{Clock, Result, link::Setup, message::Outgoing, when};
use schemars::JsonSchema;
use serde::Deserialize;

use super::definition::Extension;

#[derive(Deserialize, JsonSchema)]
pub struct Later {
    /// Hold it until this local time, as YYYY-MM-DDTHH:MM
    deliver_after: Option<String>,
}

impl Extension for Later {
    fn apply(self, setup: &Setup, outgoing: &mut Outgoing) -> Result<()> {
        let time = self.deliver_after.filter(|time| !time.trim().is_empty());
        outgoing.deliver_after =
            time.map(|time| when::time(&time, setup.timezone, Clock::default().now())).transpose()?;
        Ok(())
    }
}
