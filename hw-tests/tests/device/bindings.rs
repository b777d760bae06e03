//! The checked-in bindings against `rdma-sys`, which is generated from this machine's headers.

use std::mem::offset_of;

use twill_transport_verbs::sys;

macro_rules! same_layout {
    ($($type:ident { $($($field:ident).+)* })*) => {$(
        assert_eq!(
            (size_of::<sys::$type>(), align_of::<sys::$type>()),
            (size_of::<rdma_sys::$type>(), align_of::<rdma_sys::$type>()),
            stringify!($type)
        );
        $(assert_eq!(
            offset_of!(sys::$type, $($field).+),
            offset_of!(rdma_sys::$type, $($field).+),
            stringify!($type $($field).+)
        );)*
    )*};
}

#[test]
fn every_structure_and_field_in_use_lies_where_rdma_sys_has_it() {
    same_layout! {
        ibv_device { transport_type name ibdev_path }
        ibv_context {
            async_fd ops.poll_cq ops.req_notify_cq ops.post_srq_recv ops.post_send ops.post_recv
        }
        ibv_device_attr {
            fw_ver node_guid vendor_id vendor_part_id max_qp_wr max_sge max_cqe max_mr
            max_qp_rd_atom max_qp_init_rd_atom atomic_cap max_srq max_srq_wr phys_port_cnt
        }
        ibv_port_attr { state max_mtu active_mtu gid_tbl_len max_msg_sz lid link_layer flags }
        ibv_gid_entry { gid gid_index port_num gid_type }
        ibv_async_event { element.qp element.port_num event_type }
        ibv_mr { lkey rkey }
        ibv_comp_channel { fd }
        ibv_qp { qp_num }
        ibv_srq_init_attr { attr.max_wr attr.max_sge }
        ibv_qp_init_attr {
            send_cq recv_cq srq qp_type cap.max_send_wr cap.max_recv_wr cap.max_send_sge
            cap.max_recv_sge cap.max_inline_data
        }
        ibv_ah_attr {
            grh.dgid grh.sgid_index grh.hop_limit grh.traffic_class dlid sl is_global port_num
        }
        ibv_qp_attr {
            qp_state path_mtu qkey rq_psn sq_psn dest_qp_num qp_access_flags ah_attr pkey_index
            max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry
        }
        ibv_sge { addr length lkey }
        ibv_recv_wr { wr_id next sg_list num_sge }
        ibv_send_wr {
            wr_id next sg_list num_sge opcode send_flags wr.rdma.remote_addr wr.rdma.rkey
            wr.atomic.remote_addr wr.atomic.compare_add wr.atomic.swap wr.atomic.rkey wr.ud.ah
            wr.ud.remote_qpn wr.ud.remote_qkey
        }
        ibv_wc { wr_id status vendor_err byte_len qp_num wc_flags }
    }
    assert_eq!(
        [offset_of!(sys::ibv_send_wr, __bindgen_anon_1), offset_of!(sys::ibv_wc, __bindgen_anon_1)],
        [
            offset_of!(rdma_sys::ibv_send_wr, imm_data_invalidated_rkey_union),
            offset_of!(rdma_sys::ibv_wc, imm_data_invalidated_rkey_union)
        ]
    );
}

macro_rules! same_values {
    ($number:expr; $($group:ident { $($name:ident)* })*) => {$($(
        assert_eq!(i64::from(sys::$name), $number(rdma_sys::$group::$name), stringify!($name));
    )*)*};
}

#[test]
fn every_constant_in_use_has_the_value_that_rdma_sys_gives_it() {
    same_values! { i64::from;
        ibv_transport_type { IBV_TRANSPORT_IB }
        ibv_atomic_cap { IBV_ATOMIC_NONE }
        ibv_mtu { IBV_MTU_256 IBV_MTU_4096 }
        ibv_port_state { IBV_PORT_INIT IBV_PORT_ARMED IBV_PORT_ACTIVE IBV_PORT_ACTIVE_DEFER }
        ibv_qp_type { IBV_QPT_RC IBV_QPT_UD }
        ibv_qp_state { IBV_QPS_RESET IBV_QPS_INIT IBV_QPS_RTR IBV_QPS_RTS IBV_QPS_ERR }
        ibv_wr_opcode {
            IBV_WR_RDMA_WRITE IBV_WR_RDMA_WRITE_WITH_IMM IBV_WR_SEND IBV_WR_SEND_WITH_IMM
            IBV_WR_RDMA_READ IBV_WR_ATOMIC_CMP_AND_SWP IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        ibv_wc_status {
            IBV_WC_SUCCESS IBV_WC_LOC_LEN_ERR IBV_WC_LOC_QP_OP_ERR IBV_WC_LOC_PROT_ERR
            IBV_WC_WR_FLUSH_ERR IBV_WC_REM_INV_REQ_ERR IBV_WC_REM_ACCESS_ERR IBV_WC_REM_OP_ERR
            IBV_WC_RETRY_EXC_ERR IBV_WC_RNR_RETRY_EXC_ERR
        }
    }
    same_values! { |event| event as i64;
        ibv_event_type {
            IBV_EVENT_CQ_ERR IBV_EVENT_QP_FATAL IBV_EVENT_QP_REQ_ERR IBV_EVENT_QP_ACCESS_ERR
            IBV_EVENT_DEVICE_FATAL IBV_EVENT_PORT_ACTIVE IBV_EVENT_PORT_ERR IBV_EVENT_LID_CHANGE
            IBV_EVENT_PKEY_CHANGE IBV_EVENT_SRQ_ERR IBV_EVENT_QP_LAST_WQE_REACHED
            IBV_EVENT_GID_CHANGE
        }
    }
    macro_rules! same_flags {
        ($($group:ident $names:tt)*) => {
            $(same_values! { |flag: rdma_sys::$group| i64::from(flag.0); $group $names })*
        };
    }
    same_flags! {
        ibv_wc_flags { IBV_WC_WITH_IMM }
        ibv_send_flags { IBV_SEND_SIGNALED IBV_SEND_INLINE }
        ibv_access_flags {
            IBV_ACCESS_LOCAL_WRITE IBV_ACCESS_REMOTE_WRITE IBV_ACCESS_REMOTE_READ
            IBV_ACCESS_REMOTE_ATOMIC
        }
        ibv_qp_attr_mask {
            IBV_QP_STATE IBV_QP_ACCESS_FLAGS IBV_QP_PKEY_INDEX IBV_QP_PORT IBV_QP_QKEY IBV_QP_AV
            IBV_QP_PATH_MTU IBV_QP_TIMEOUT IBV_QP_RETRY_CNT IBV_QP_RNR_RETRY IBV_QP_RQ_PSN
            IBV_QP_MAX_QP_RD_ATOMIC IBV_QP_MIN_RNR_TIMER IBV_QP_SQ_PSN IBV_QP_MAX_DEST_RD_ATOMIC
            IBV_QP_DEST_QPN
        }
    }
}
