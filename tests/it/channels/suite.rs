//! Which cases each ability brings.

/// `conformance!(Peer: basic, groups)`, or `conformance!(#[ignore = "needs …"] Peer: basic)`.
macro_rules! conformance {
    ($(#[$attribute:meta])* $peer:ty: $($set:ident),+ $(,)?) => {
        conformance!(@sets [$(#[$attribute])*] $peer: $($set)+);
    };
    (@sets $attributes:tt $peer:ty: $($set:ident)+) => { $(conformance!(@$set $attributes $peer);)+ };

    (@basic $a:tt $p:ty) => {
        conformance!(@cases $a $p, messages:
            a_message_is_answered_once_also_across_a_restart
            awkward_text_arrives_intact
            long_replies_are_split_and_rejoin
            a_missing_secret_shows_in_status_and_stops_nothing
            a_disabled_channel_does_not_start);
    };
    (@token $a:tt $p:ty) => { conformance!(@cases $a $p, messages: a_wrong_token_shows_in_status); };
    (@instances $a:tt $p:ty) => { conformance!(@cases $a $p, messages: two_instances_keep_apart); };
    (@bots $a:tt $p:ty) => { conformance!(@cases $a $p, messages: other_bots_are_ignored); };
    (@quotes $a:tt $p:ty) => { conformance!(@cases $a $p, messages: a_quoted_message_reaches_the_agent); };
    (@direct $a:tt $p:ty) => { conformance!(@cases $a $p, rooms: a_pairing_code_makes_an_owner); };
    (@opens_direct $a:tt $p:ty) => { conformance!(@cases $a $p, rooms: the_bot_opens_a_direct_chat); };
    (@groups $a:tt $p:ty) => {
        conformance!(@cases $a $p, rooms: a_group_is_answered_only_on_a_mention a_reply_pings_no_room);
    };
    (@threads $a:tt $p:ty) => { conformance!(@cases $a $p, rooms: each_thread_gets_its_own_answer); };
    (@files $a:tt $p:ty) => { conformance!(@cases $a $p, tools: files_travel_both_ways); };
    (@edits $a:tt $p:ty) => { conformance!(@cases $a $p, tools: an_agent_edits_its_message); };
    (@reactions $a:tt $p:ty) => { conformance!(@cases $a $p, tools: an_agent_reacts); };
    (@buttons $a:tt $p:ty) => { conformance!(@cases $a $p, tools: a_click_answers_a_card); };
    (@typing $a:tt $p:ty) => { conformance!(@cases $a $p, tools: the_bot_types_while_the_agent_works); };
    (@streaming $a:tt $p:ty) => {
        conformance!(@cases $a $p, drafts:
            a_draft_grows_and_the_reply_takes_its_place
            a_draft_that_nothing_replaces_is_deleted
            without_streaming_there_is_no_draft);
    };
    (@faults $a:tt $p:ty) => {
        conformance!(@cases $a $p, faults:
            throttled_replies_wait_and_keep_their_order
            an_outage_loses_nothing_and_logs_no_secret
            a_refusal_shows_in_status_and_is_not_retried
            sends_keep_the_pace
            malformed_events_hold_up_nothing);
    };
    (@reconnects $a:tt $p:ty) => { conformance!(@cases $a $p, faults: a_lost_connection_is_made_again); };
    (@fallback $a:tt $p:ty) => { conformance!(@cases $a $p, faults: refused_markup_is_sent_as_plain_text); };
    (@downloads $a:tt $p:ty) => {
        conformance!(@cases $a $p, faults:
            an_event_outlives_a_kill_before_it_is_stored
            an_oversized_attachment_gets_a_notice);
    };

    (@cases $attributes:tt $peer:ty, $module:ident: $($case:ident)+) => {
        $(conformance!(@case $attributes $peer, $module, $case);)+
    };
    (@case [$(#[$attribute:meta])*] $peer:ty, $module:ident, $case:ident) => {
        #[tokio::test]
        $(#[$attribute])*
        async fn $case() {
            crate::channels::cases::$module::$case::<$peer>().await;
        }
    };
}
