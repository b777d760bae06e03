// MPICH's C++ bindings, whose callbacks reach Twill through private functions.
#include <mpi.h>

#include <cassert>

static int handled, deleted;

static void add(const void *in, void *inout, int count, const MPI::Datatype &type) {
    assert(count == 1 && type == MPI::INT);
    *static_cast<int *>(inout) += *static_cast<const int *>(in);
}

static void handle(MPI::Comm &comm, int *code, ...) { handled = comm.Get_size() > 0 ? *code : -1; }

static int copy(const MPI::Comm &comm, int, void *state, void *, void *out, bool &keep) {
    *static_cast<void **>(out) = state;
    keep = comm == MPI::COMM_WORLD;
    return MPI::SUCCESS;
}

static int forget(MPI::Comm &, int, void *value, void *state) {
    deleted += value == state;
    return MPI::SUCCESS;
}

int main() {
    MPI::Init();
    int one = 1, total = 0, size = MPI::COMM_WORLD.Get_size();
    MPI::Op op;
    op.Init(add, true);
    MPI::COMM_WORLD.Allreduce(&one, &total, 1, MPI::INT, op);
    assert(total == size);
    op.Free();

    int key = MPI::Comm::Create_keyval(copy, forget, &total);
    MPI::COMM_WORLD.Set_attr(key, &one);
    MPI::Intracomm comm = MPI::COMM_WORLD.Dup();
    void *value;
    assert(comm.Get_attr(key, &value) && value == &total);

    comm.Set_errhandler(MPI::Comm::Create_errhandler(handle));
    comm.Call_errhandler(MPI::ERR_TAG);
    assert(handled == MPI::ERR_TAG);
    comm.Set_errhandler(MPI::ERRORS_THROW_EXCEPTIONS);
    try {
        comm.Send(&one, 1, MPI::INT, size, 0);
        assert(!"a send to no rank succeeded");
    } catch (MPI::Exception &exception) {
        assert(exception.Get_error_class() == MPI::ERR_RANK);
    }
    comm.Free();
    assert(deleted == 1);
    MPI::Finalize();
}
