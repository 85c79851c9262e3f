mod casts;
mod groups;
mod options;
mod others;
