//! The simulator's own features: its reports, schedules, profiles and injected failures.

mod failures;
mod profiles;
mod reports;
mod scale;
mod schedules;
