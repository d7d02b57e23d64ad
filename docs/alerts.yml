# Prometheus rules for the metrics of `snapblk stats --prometheus`. monitoring.md explains them.
groups:
  - name: snapblk
    rules:
      - alert: SnapblkWritesNotPushed
        # Set this to the longest --persist-every of your disks, plus the loss that you can bear.
        expr: snapblk_disk_unpushed_age_seconds > 60 and snapblk_disk_persistent == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.disk }} has had a write for {{ $value | humanizeDuration }} that no store has."
      - alert: SnapblkDiskStalled
        expr: snapblk_disk_stalled == 1
        labels: {severity: page}
        annotations:
          summary: "The requests of {{ $labels.disk }} are waiting, and will fail at --io-deadline."
      - alert: SnapblkRequestsFailed
        expr: increase(snapblk_disk_errors_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests of {{ $labels.disk }} have failed."
      - alert: SnapblkDiskDiverged
        expr: snapblk_diverged_disks > 0
        labels: {severity: warning}
        annotations:
          summary: "A sandbox has two versions, and somebody must choose one."
      - alert: SnapblkPushOwed
        expr: snapblk_owed_disks > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "A stopped disk owes a push, and the hourly timer has not made up for it."
