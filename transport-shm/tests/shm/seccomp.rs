//! System call filters. Each holds for the calling thread and the threads that it starts.

use libc::{c_long, sock_filter};

pub const ATTACH: &[c_long] = &[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];

pub fn deny(calls: &[c_long]) {
    install(calls, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, libc::SECCOMP_RET_ALLOW);
}

pub fn die_on(calls: &[c_long]) {
    install(calls, libc::SECCOMP_RET_KILL_PROCESS, libc::SECCOMP_RET_ALLOW);
}

pub fn die_on_all_but(calls: &[c_long]) {
    install(calls, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_KILL_PROCESS);
}

fn install(calls: &[c_long], listed: u32, others: u32) {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
        steps.push(step(libc::BPF_RET, 0, listed));
    }
    steps.push(step(libc::BPF_RET, 0, others));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.leak().as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` points to as many steps as it says.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &program) }, 0);
}
