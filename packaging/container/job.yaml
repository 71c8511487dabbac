# Two unprivileged containers exchange checked data through their node's daemon. For a server on
# another node, give the client that node's address.
apiVersion: batch/v1
kind: Job
metadata:
  name: mpxyd-rping
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 300
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 65534
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: mpxyd
          imagePullPolicy: IfNotPresent
          args: [run, --lib-dir=/opt/mpxyd, --report, --, rping, -s, -C, "10", -V]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/mpxyd, readOnly: true }
        - name: client
          image: mpxyd
          imagePullPolicy: IfNotPresent
          env:
            - name: SERVER
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
          # The server may start later.
          args: [run, --lib-dir=/opt/mpxyd, --report, --, sh, -c,
                 'until rping -c -a "$SERVER" -C 10 -vV; do sleep 1; done']
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/mpxyd, readOnly: true }
      volumes:
        - name: socket
          hostPath: { path: /run/mpxyd, type: Directory }
