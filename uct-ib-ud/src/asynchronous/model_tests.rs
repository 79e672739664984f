//! The table of sleeping tasks, against a list.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use fastrand::Rng;

use super::sleepers::{Sleepers, Topic};

/// Logs its number when it is woken.
struct Task(usize, Arc<Mutex<Vec<usize>>>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.1.lock().unwrap().push(self.0);
    }
}

#[test]
fn each_sleeper_is_woken_once_and_only_for_its_topic() {
    for seed in 0..100 {
        let (mut rng, log) = (Rng::with_seed(seed), Arc::new(Mutex::new(Vec::new())));
        let (mut sleepers, mut tickets) = (Sleepers::default(), Vec::new());
        let mut asleep: Vec<(usize, Topic)> = Vec::new();
        for _ in 0..200 {
            let key = rng.usize(..3);
            let topic =
                rng.choice([Topic::Readable(key), Topic::Done(key), Topic::Device]).unwrap();
            let mut due = Vec::new();
            match (rng.u8(..40), rng.choice(0..tickets.len())) {
                (0, _) => {
                    sleepers.wake_all();
                    due.append(&mut asleep);
                }
                (1..10, _) => {
                    sleepers.wake(topic);
                    due.extend(asleep.extract_if(.., |(_, wanted)| *wanted == topic));
                }
                (10..20, Some(task)) => {
                    let was_asleep = asleep.extract_if(.., |(other, _)| *other == task).count() > 0;
                    assert_eq!(sleepers.remove(tickets[task]), was_asleep, "seed {seed}");
                }
                _ => {
                    let waker = Waker::from(Arc::new(Task(tickets.len(), log.clone())));
                    asleep.push((tickets.len(), topic));
                    tickets.push(sleepers.insert(topic, &waker));
                }
            }
            sleepers.woken.drain(..).for_each(Waker::wake);
            let mut woken = std::mem::take(&mut *log.lock().unwrap());
            woken.sort_unstable();
            assert!(due.iter().map(|(task, _)| task).eq(&woken), "seed {seed}");
            assert_eq!(sleepers.is_empty(), asleep.is_empty(), "seed {seed}");
        }
    }
}
