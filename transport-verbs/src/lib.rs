//! Twill's InfiniBand and RoCE transport.
