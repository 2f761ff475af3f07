//! Slack takes a reaction by name only.

/// The usual reactions. A table of all emoji would cost every broker memory at its start.
const NAMES: &str = "👍 +1 👎 -1 ❤ heart 🔥 fire 🎉 tada 👀 eyes ✅ white_check_mark ✔ heavy_check_mark ❌ x \
    ⚠ warning ❓ question ❗ exclamation 👌 ok_hand 👏 clap 🙏 pray 🙌 raised_hands 👋 wave 💪 muscle \
    🤝 handshake 🤔 thinking_face 😀 grinning 😄 smile 😁 grin 😂 joy 🙂 slightly_smiling_face 😊 blush \
    😉 wink 😍 heart_eyes 😎 sunglasses 😮 open_mouth 😢 cry 😭 sob 😅 sweat_smile 🤷 shrug 🚀 rocket \
    💯 100 ⭐ star ✨ sparkles 💡 bulb 🐛 bug 📌 pushpin 📝 memo 🔍 mag ⏳ hourglass_flowing_sand \
    ⚡ zap 🏆 trophy 🤖 robot_face 🚨 rotating_light";

/// For one of the usual emoji in any skin tone, or for a name such as `:tada:`.
pub fn name(emoji: &str) -> Option<&str> {
    if emoji.is_ascii() {
        return Some(emoji.trim_matches(':'));
    }
    let base = emoji.trim_end_matches(|c| matches!(c, '\u{fe0f}' | '\u{1f3fb}'..='\u{1f3ff}'));
    NAMES.split(' ').skip_while(|word| *word != base).nth(1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_emoji_has_its_name() {
        let names = ["👍🏽", "❤️", "🚨", ":party_parrot:", "🦑"].map(super::name);
        assert_eq!(names, [Some("+1"), Some("heart"), Some("rotating_light"), Some("party_parrot"), None]);
    }
}
