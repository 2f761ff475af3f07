//! Extends the send tools with a time to deliver at.

use nacelle_schema::{Clock, Result, link::Setup, message::Outgoing, when};
use schemars::JsonSchema;
use serde::Deserialize;

use super::definition::Extension;

#[derive(Deserialize, JsonSchema)]
pub struct Later {
    /// Hold it until a local time, such as "2030-01-31 09:00" or "in 20m"
    deliver_after: Option<String>,
}

impl Extension for Later {
    fn apply(self, setup: &Setup, outgoing: &mut Outgoing) -> Result<()> {
        if let Some(time) = self.deliver_after.filter(|time| !time.trim().is_empty()) {
            outgoing.deliver_after = Some(when::time(&time, setup.timezone, Clock::default().now())?);
        }
        Ok(())
    }
}
