//! Virtual topologies (MPI 4.1, chapter 8).

use super::{Communicator, Threading};
use crate::{
    Result,
    topology::{Adjacency, Dimension, Edge, Graph, Grid, Topology, balance},
};

/// Virtual topologies. Members keep their ranks, and duplicates keep the topology.
///
/// ```
/// # fn main() -> twill::Result<()> {
/// let universe = twill::init()?;
/// let torus = universe.world().cart_create([0, 0], [true, true])?;
/// let mut around = [0; 4];
/// torus.neighbour_allgather(&[torus.rank()], &mut around)?;
/// assert_eq!(around, torus.neighbours()?.0);
/// # drop(torus);
/// # universe.finalize() }
/// ```
impl<T: Threading> Communicator<'_, T> {
    /// A communicator for as many ranks as `grid` has. All members give the same grid.
    #[doc(alias = "MPI_Cart_create")]
    pub fn with_grid(&self, grid: Grid) -> Result<Option<Self>> {
        self.make(self.raw.with_grid(grid))
    }

    /// A grid of all members. `sizes` that are 0 are chosen, as equal as can be.
    #[doc(alias("MPI_Cart_create", "MPI_Dims_create"))]
    pub fn cart_create<const N: usize>(
        &self,
        mut sizes: [u32; N],
        periodic: [bool; N],
    ) -> Result<Self> {
        balance(self.size(), &mut sizes)?;
        let dimensions =
            sizes.into_iter().zip(periodic).map(|(size, periodic)| Dimension { size, periodic });
        Ok(self.with_grid(Grid::new(dimensions)?)?.expect("the grid has every member"))
    }

    /// The size of each dimension of its grid.
    #[doc(alias = "MPI_Cart_get")]
    pub fn cart_dims(&self) -> Result<Vec<u32>> {
        Ok(self.grid()?.dimensions().iter().map(|it| it.size).collect())
    }

    /// Where `rank` is in its grid.
    #[doc(alias = "MPI_Cart_coords")]
    pub fn cart_coords(&self, rank: u32) -> Result<Vec<u32>> {
        self.grid()?.coordinates(rank)
    }

    /// The rank at `coordinates` in its grid. Those of a periodic dimension wrap.
    #[doc(alias = "MPI_Cart_rank")]
    pub fn cart_rank(&self, coordinates: &[i64]) -> Result<u32> {
        self.grid()?.rank_at(coordinates)
    }

    /// The source and the destination of a shift by `steps` along `axis`, or [`NO_PROCESS`](crate::NO_PROCESS).
    #[doc(alias = "MPI_Cart_shift")]
    pub fn cart_shift(&self, axis: usize, steps: i32) -> Result<(u32, u32)> {
        self.grid()?.shift(self.rank(), axis, steps)
    }

    /// A communicator for as many ranks as `graph` has. All members give the same graph.
    #[doc(alias = "MPI_Graph_create")]
    pub fn with_graph(&self, graph: Graph) -> Result<Option<Self>> {
        self.make(self.raw.with_graph(graph))
    }

    /// A distributed graph in which each member gives its own edges, in and out.
    #[doc(alias = "MPI_Dist_graph_create_adjacent")]
    pub fn with_adjacency(&self, adjacency: Adjacency) -> Result<Self> {
        self.block_on(self.raw.with_adjacency(adjacency)).map(Self::new)
    }

    /// A distributed graph in which any member may give any edge.
    #[doc(alias = "MPI_Dist_graph_create")]
    pub fn with_edges(&self, edges: &[Edge], weighted: bool) -> Result<Self> {
        self.block_on(self.raw.with_edges(edges, weighted)).map(Self::new)
    }

    /// Partitions its grid into subgrids with the dimensions to `keep`, and returns this member's.
    #[doc(alias = "MPI_Cart_sub")]
    pub fn sub_grid(&self, keep: &[bool]) -> Result<Self> {
        self.block_on(self.raw.sub_grid(keep)).map(Self::new)
    }

    /// Its topology, if it has one.
    #[doc(alias = "MPI_Topo_test")]
    pub fn topology(&self) -> Option<&Topology> {
        self.raw.topology()
    }

    /// Its topology, which must be a grid.
    pub fn grid(&self) -> Result<&Grid> {
        self.raw.grid()
    }

    /// This member's sources and destinations, in the order of a neighbourhood collective's blocks.
    /// In a grid both are, for each dimension, the rank before and the rank after. Off the edge
    /// that is [`NO_PROCESS`](crate::NO_PROCESS), whose block is left alone.
    #[doc(alias("MPI_Graph_neighbors", "MPI_Dist_graph_neighbors"))]
    pub fn neighbours(&self) -> Result<(&[u32], &[u32])> {
        self.raw.neighbours()
    }
}
