//! `ncclGroupStart` and `ncclGroupEnd`.

use allfold_gpu_coll::group;

use super::types::{SimInfo, output};

exports! {
    fn ncclGroupStart() {
        group::start();
        Ok(())
    }

    fn ncclGroupEnd() { group::end() }

    fn ncclGroupSimulateEnd(info: *mut SimInfo) {
        group::end_simulated(|time| {
            let info = output(info)?.assume_init_mut();
            info.check()?;
            info.microseconds = time.as_secs_f32() * 1e6;
            Ok(())
        })
    }
}
