//! The verbs link: one UD queue pair on InfiniBand or RoCE.

#[allow(unsafe_code)]
mod sys;
