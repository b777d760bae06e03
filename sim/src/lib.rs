//! Many Twill engines in one process, on a seeded virtual network.
